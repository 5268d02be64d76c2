"""An output of plain HTML that goes on updating in a reloaded tab. It is no widget, so a saved notebook shows it.

Once reloaded, Jupyter's page no longer knows which output an update is for, and it cannot restore a widget while a cell
runs. So an unfinished output carries a script, which listens to the page's kernel itself if no update reaches it. In
Colab the page does not give the kernel's address, and the script does nothing.
"""

import json
import secrets
from collections import deque
from typing import Any

from IPython.display import display

from nbkit.notebook.internals import kernel_id, when_comm_opens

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
        self._content, self._is_final = {"text/html": "", "text/plain": ""}, True
        self.is_shown = False

    def show(self) -> None:
        """Adds it to the running cell."""
        self.is_shown = True
        self._send(update=False)

    def set(self, html: str, text: str = "", is_final: bool = True) -> None:
        if is_final and self._content == {"text/html": html, "text/plain": text}:
            return
        self._version += 1
        if not is_final:
            given = {"id": self._id, "version": self._version, "kernel": kernel_id(), "target": _CATCH_UP}
            html = f'<div id="{self._id}">{html}</div><script>({_LISTEN})({json.dumps(given)})</script>'
            if self not in _kept:
                _kept.append(self)
                when_comm_opens(_CATCH_UP, _catch_up)
        self._content, self._is_final = {"text/html": html, "text/plain": text}, is_final
        if self.is_shown:
            self._send(update=True)

    def _send(self, update: bool) -> None:
        display(self._content, raw=True, metadata={"is_final": self._is_final}, display_id=self._id, update=update)


def _catch_up(request: dict[str, Any]) -> None:
    for output in _kept:
        if output._id == request.get("id"):
            output._send(update=True)
