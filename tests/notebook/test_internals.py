"""The undocumented parts of ipykernel and ipywidgets that the views use. A failure here means that one has moved."""

import os
import sys
from pathlib import Path

import ipywidgets
import pytest
from jupyter_client.manager import KernelManager

from nbkit.notebook import internals, widgets
from tests.support.jupyter import PROJECT


@pytest.fixture(scope="module")
def kernel(tmp_path_factory):
    manager = KernelManager(connection_file=str(tmp_path_factory.mktemp("kernel") / "kernel-its-id.json"))
    manager.start_kernel(env=os.environ | {"PYTHONPATH": str(PROJECT)})
    (client := manager.client()).start_channels()
    client.wait_for_ready(300)
    printed(client, "from nbkit.notebook.internals import *")
    yield client
    client.stop_channels()
    manager.shutdown_kernel(now=True)


def printed(kernel, code):
    """What a cell prints, and the id of its request."""
    outputs = []
    reply = kernel.execute_interactive(code, output_hook=outputs.append, timeout=300)
    assert reply["content"]["status"] == "ok", f"{reply['content']['evalue']}: mend nbkit/notebook/internals.py"
    return "".join(each["content"].get("text", "") for each in outputs).strip(), reply["parent_header"]["msg_id"]


def test_ipykernel_tells_which_cell_is_running(kernel):
    cell, request = printed(kernel, "print(running_cell())")
    assert cell == request


def test_ipykernel_tells_its_connection_file(kernel):
    assert printed(kernel, "print(kernel_id())")[0] == "its-id"


def test_ipykernel_hands_over_a_comm_that_the_page_opens(kernel):
    printed(kernel, "when_comm_opens('target', (asked := []).append)")
    content = {"comm_id": "any", "target_name": "target", "data": {"id": 7}}
    kernel.shell_channel.send(kernel.session.msg("comm_open", content))
    assert printed(kernel, "print(asked)")[0] == "[{'id': 7}]"


def test_ipywidgets_marks_a_view_whose_kernel_has_gone():
    scripts = Path(sys.prefix, "share/jupyter").glob("*extensions/*jupyter*widgets/**/*.js")
    assert any(internals.DISCONNECTED.encode() in script.read_bytes() for script in scripts)


def test_ipywidgets_tells_which_widget_the_page_last_changed():
    typed_in, other = widgets.Text(), widgets.Text()
    assert isinstance(typed_in.layout, ipywidgets.Layout) and typed_in.layout is other.layout
    typed_in._handle_msg({"content": {"data": {"method": "update", "state": {"value": "a"}}}, "buffers": []})
    widgets.close(typed_in, other)
    assert typed_in.comm and not other.comm
