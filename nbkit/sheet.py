"""Captioned pictures as static HTML, which still shows when a notebook is saved and reopened."""

import base64
import io
from collections.abc import Iterable
from html import escape

from PIL import Image

SMALLEST = 128


def text(content: str) -> str:
    # The classes stop Jupyter from reading a pair of dollar signs as mathematics.
    return f'<div class="tex2jax_ignore mathjax_ignore" style="overflow-wrap:anywhere">{escape(content)}</div>'


def figure(image: Image.Image, *caption_lines: str, largest: int) -> str:
    thumbnail = image.copy()
    thumbnail.thumbnail((largest, largest))
    encoded = io.BytesIO()
    thumbnail.save(encoded, "JPEG", quality=90, subsampling=0)
    source = "data:image/jpeg;base64," + base64.b64encode(encoded.getvalue()).decode()
    caption = "".join(map(text, caption_lines))
    return (
        f'<div style="width:{max(thumbnail.width, SMALLEST)}px;font-size:85%">'
        f'<img src="{source}" alt="" style="width:100%">{caption}</div>'
    )


def row(figures: Iterable[str]) -> str:
    return f'<div style="display:flex;flex-wrap:wrap;gap:8px;margin:4px 0 12px">{"".join(figures)}</div>'
