"""A real Jupyter server on this machine, and a notebook on it in Chromium.

That is JupyterLab where it is installed, with ipywidgets 8, and otherwise Notebook 6, with Colab's ipywidgets 7.7.1.
"""

import json
import os
import secrets
import shutil
import subprocess
import sys
import time
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path

from playwright.sync_api import expect, sync_playwright

PROJECT = Path(__file__).parents[2]
IS_LAB = find_spec("jupyterlab") is not None
CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
OFFLINE = ["--disable-quic", "--disable-background-networking", "--disable-component-update", "--disable-sync"]
PATIENCE_MS = 300_000
expect.set_options(timeout=PATIENCE_MS)


@contextmanager
def served(folder, home):
    """Gives the URL of a notebook in `folder`, by its name."""
    token = secrets.token_hex(16)
    places = {f"JUPYTER_{name}_DIR": str(home / name) for name in ("CONFIG", "DATA", "RUNTIME")}
    environment = os.environ | places | {"JUPYTER_TOKEN": token, "PYTHONPATH": str(PROJECT), "IPYTHONDIR": str(home)}
    environment["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    lab = ["jupyterlab", "--expose-app-in-browser", "--LabApp.extension_manager=readonly", "--LabApp.news_url=None"]
    lab += ["--LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate"]
    for plugin, settings in {
        "notebook-extension/tracker": {"windowingMode": "none"},
        "apputils-extension/notification": {"fetchNews": "false"},
        "docmanager-extension/plugin": {"autosave": False},
    }.items():
        (path := home / f"CONFIG/lab/user-settings/@jupyterlab/{plugin}.jupyterlab-settings").parent.mkdir(parents=True)
        path.write_text(json.dumps(settings))
    command = [
        sys.executable,
        "-m",
        *(lab if IS_LAB else ["notebook"]),
        "--no-browser",
        "--allow-root",
        "--ip=127.0.0.1",
    ]
    with (home / "log").open("w") as log:
        server = subprocess.Popen(command, cwd=folder, env=environment, stdout=log, stderr=log)
    try:
        while (
            not (written := [file.read_text() for file in (home / "RUNTIME").glob("*server-*.json")]) or not written[0]
        ):
            assert server.poll() is None, (home / "log").read_text()
            time.sleep(0.2)
        time.sleep(1)
        port = json.loads(written[0])["port"]
        yield lambda name: f"http://127.0.0.1:{port}/{'doc/tree' if IS_LAB else 'notebooks'}/{name}?token={token}"
    finally:
        server.terminate()
        server.wait()


@contextmanager
def opened(url, has_kernel=True, **page_options):
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=CHROMIUM, args=OFFLINE).new_page(**page_options)
        page.set_default_timeout(PATIENCE_MS)
        page.on("dialog", lambda dialog: dialog.accept())
        page.goto(url)
        notebook = Notebook(page)
        if has_kernel:
            notebook.wait_until_idle()
        yield notebook


class Notebook:
    _SESSION = "jupyterapp.shell.currentWidget?.sessionContext"

    def __init__(self, page):
        self.page = page

    def output(self, code):
        """Of the cell that has this code."""
        cell, output = (".jp-CodeCell", ".jp-Cell-outputArea") if IS_LAB else (".code_cell", ".output")
        source = self.page.locator(".cm-content, .CodeMirror-code").filter(has_text=code)
        return self.page.locator(cell).filter(has=source).first.locator(output).first

    def run_all(self):
        self._do("notebook:run-all-cells", "execute_all_cells()")

    def interrupt(self):
        self._do("notebook:interrupt-kernel", "kernel.interrupt()")

    def save(self):
        self.page.evaluate(
            "jupyterapp.commands.execute('docmanager:save')" if IS_LAB else "Jupyter.notebook.save_notebook()"
        )

    def restart(self):
        if IS_LAB:
            self.page.evaluate(f"{self._SESSION}.restartKernel()")
        else:
            self.page.evaluate("new Promise(done => Jupyter.notebook.kernel.restart(() => setTimeout(done, 1000)))")
        self.wait_until_idle()

    def run(self, code):
        """The cell that has this code."""
        if IS_LAB:
            cells = "jupyterapp.shell.currentWidget.content"
            self.page.evaluate(
                f"code => {cells}.activeCellIndex = {cells}.widgets.findIndex("
                "cell => cell.model.sharedModel.getSource().includes(code))",
                code,
            )
        found = f"get_cells().find(cell => cell.get_text().includes({json.dumps(code)}))"
        self._do("notebook:run-cell", f"{found}.execute()")

    @contextmanager
    def without_timers(self):
        """As in a hidden tab, where they fire once a minute."""
        self.page.evaluate("window.realTimers = [setTimeout, setInterval]; setTimeout = setInterval = () => 0; 0")
        yield
        self.page.evaluate("[window.setTimeout, window.setInterval] = realTimers; 0")

    def clear(self):
        self._do("notebook:clear-all-cell-outputs", "clear_all_output()")

    def download(self, button):
        """Presses it, and returns the name and the path of what the browser saves."""
        with self.page.expect_download() as started:
            button.click()
        return started.value.suggested_filename, started.value.path()

    def wait_until_idle(self):
        """The kernel answers in order, so this returns once it has dealt with all that was asked of it."""
        if IS_LAB:
            kernel = f"{self._SESSION}?.session?.kernel"
            self.page.wait_for_function(f"window.jupyterapp && {kernel}?.connectionStatus == 'connected'")
            self.page.evaluate(f"{kernel}.requestExecute({{code: '', silent: true}}).done.then(() => 0)")
        else:
            self.page.wait_for_function("window.Jupyter?.notebook?.kernel?.is_connected() && !!Jupyter.WidgetManager")
            self.page.evaluate(
                "new Promise(done => Jupyter.notebook.kernel.execute('', {shell: {reply: () => done()}}))"
            )

    def _do(self, in_lab, in_notebook):
        self.page.evaluate(
            f"void jupyterapp.commands.execute('{in_lab}')" if IS_LAB else f"void Jupyter.notebook.{in_notebook}"
        )
