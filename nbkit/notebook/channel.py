"""Requests from a script in the page to the kernel, and their replies. Uploads and downloads go through it in pieces.

A request is the value of a hidden text box, and the reply is its placeholder. The script waits for that to change,
because a hidden tab's timers fire as seldom as once a minute.

anywidget has such messages built in, but a page that was open when it was installed cannot show it until it is
reloaded, and Kaggle does not come with it. In Colab it would fetch its script from a third party's CDN.
"""

import json
from collections.abc import Callable
from html import escape
from typing import Any

from nbkit.notebook import widgets

# Colab may drop a message over 1 MB, and base64 adds a third.
PIECE_BYTES = 2**19
_ASK = """
const box = this.closest('.nbkit-channel').querySelector('textarea');
const ask = request => new Promise(done => {
  const id = `${Math.random()} `;
  new MutationObserver((_, observer) => {
    if (!box.placeholder.startsWith(id)) return;
    observer.disconnect();
    done(JSON.parse(box.placeholder.slice(id.length)));
  }).observe(box, {attributeFilter: ['placeholder']});
  box.value = id + JSON.stringify(request);
  box.dispatchEvent(new Event('input', {bubbles: true}));
});
"""


def handler(script: str) -> str:
    """For an attribute such as `onclick`. The script can `await ask(request)`."""
    return escape(f"(async () => {{{_ASK}{script}}})()")


def channel(html: str, reply_to: Callable[..., dict[str, Any]]) -> widgets.Widget:
    """Shows `html`, whose handlers call `reply_to` with a request's fields. A reply with an "error" ends a transfer."""

    def asked(change: dict[str, str]) -> None:
        if not change["new"]:
            return
        number, _, request = change["new"].partition(" ")
        reply = {"error": "That failed in the kernel."}
        try:
            reply = reply_to(**json.loads(request))
        finally:
            with box.hold_sync():
                box.value, box.placeholder = "", f"{number} {json.dumps(reply)}"

    box = widgets.Textarea().add_class("nbkit-hidden")
    box.observe(asked, "value")
    return widgets.VBox([widgets.HTML(html), box]).add_class("nbkit-channel")
