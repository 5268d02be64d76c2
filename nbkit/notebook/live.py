"""An output of plain HTML that goes on updating in a reloaded tab. It is no widget, so a saved notebook shows it.

Once reloaded, Jupyter's page no longer knows which output an update is for, and it cannot restore a widget while a cell
runs. So an unfinished output carries a script, which listens to the page's kernel itself if no update reaches it. Colab
has no such address, and the script does nothing there.
"""

import json
import re
import secrets
from collections import deque
from typing import Any

from nbkit.runtime import notebook_shell

# The outputs that a page can still catch up with.
MOST_KEPT = 6
_CATCH_UP = "nbkit.catch_up"
_LISTEN = """
({id, version, kernel, target}) => {
  const seen = window.nbkitSeen ??= {}, isFirst = !(seen[id] < version);
  seen[id] = version;
  const settings = document.getElementById('jupyter-config-data')?.textContent;
  const base = settings ? JSON.parse(settings).baseUrl : document.body.dataset.baseUrl;
  if (isFirst && base && kernel) setTimeout(() => {
    if (seen[id] != version) return;
    const session = String(Math.random()).slice(2);
    const address = new URL(`${base}api/kernels/${kernel}/channels?session_id=${session}`, location.href);
    const socket = new WebSocket(address.href.replace('http', 'ws'));
    // The run may have ended already. The kernel answers this when no cell is running.
    socket.onopen = () => socket.send(JSON.stringify({
      channel: 'shell', parent_header: {}, metadata: {}, content: {comm_id: session, target_name: target, data: {id}},
      header: {msg_id: session, session, msg_type: 'comm_open', username: '', version: '5.3'},
    }));
    socket.onmessage = ({data}) => {
      if (seen[id] != version) return socket.close();
      if (!data.includes?.(id)) return;
      const {content} = JSON.parse(data), box = document.getElementById(id);
      if (content.transient?.display_id != id) return;
      if (box) box.innerHTML = content.data['text/html'];
      if (content.metadata.is_final) socket.close();
    };
  }, 3000);
}
"""
_kept: deque["LiveOutput"] = deque(maxlen=MOST_KEPT)


class LiveOutput:
    def __init__(self) -> None:
        self._id, self._version = f"nbkit-{secrets.token_hex(8)}", 0
        self._content: dict[str, str] = {}
        self._is_final = True

    def show(self, html: str, text: str, is_final: bool) -> None:
        """The first call adds the output to the running cell."""
        self._version += 1
        if not is_final:
            given = {"id": self._id, "version": self._version, "kernel": _kernel_id(), "target": _CATCH_UP}
            html = f'<div id="{self._id}">{html}</div><script>({_LISTEN})({json.dumps(given)})</script>'
            if self not in _kept:
                _kept.append(self)
                notebook_shell().kernel.comm_manager.register_target(_CATCH_UP, _catch_up)
        self._content, self._is_final = {"text/html": html, "text/plain": text}, is_final
        self._send(update=self._version > 1)

    def _send(self, update: bool) -> None:
        from IPython.display import display

        display(self._content, raw=True, metadata={"is_final": self._is_final}, display_id=self._id, update=update)


def _catch_up(comm: Any, message: dict[str, Any]) -> None:
    comm.close()
    for output in _kept:
        if output._id == message["content"]["data"].get("id"):
            output._send(update=True)


def _kernel_id() -> str | None:
    """Jupyter's server names a kernel's connection file after it."""
    file = notebook_shell().config.IPKernelApp.get("connection_file", "")
    return found[1] if (found := re.search(r"kernel-([\w-]+)\.json$", str(file))) else None
