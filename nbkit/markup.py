"""Text and pictures as static HTML, which still shows when a notebook is saved and reopened.

Colours are ones that read on a light and on a dark page, and everything else takes the page's own.
"""

import base64
import io
import math
from collections.abc import Iterable, Sequence
from html import escape

from PIL import Image

from nbkit.events import WarningText

SMALLEST = 160
ACCENT, GOOD, CAUTION, BAD = "#3b82f6", "#16a34a", "#d97706", "#ef4444"
FAINT, MUTED = "rgba(128,128,128,.3)", "font-size:85%;opacity:.75"
_IGNORED_BY_MATHJAX = "tex2jax_ignore mathjax_ignore"


def text(content: str, style: str = "") -> str:
    # Jupyter and Colab would read a pair of dollar signs as mathematics. No pair is found across elements.
    safe = escape(content).replace("$", "<span>$</span>").replace("\\", "<span>\\</span>")
    usual = "overflow-wrap:anywhere;white-space:pre-wrap;line-height:1.4"
    return f'<div class="{_IGNORED_BY_MATHJAX}" style="{usual};{style}">{safe}</div>'


def muted(content: str) -> str:
    return text(content, MUTED)


def notice(content: str, colour: str) -> str:
    return text(content, f"border-left:3px solid {colour};padding:2px 8px;margin:4px 0") if content else ""


def lines(report: Iterable[str]) -> str:
    """Warnings are highlighted."""
    shown = (notice(line, CAUTION) if isinstance(line, WarningText) else text(line, "margin:3px 0") for line in report)
    return "".join(shown)


def page(html: str) -> str:
    return f'<div style="max-width:62em">{html}</div>'


def code(content: str) -> str:
    return text(content, "font-family:monospace;font-size:90%;white-space:pre;overflow-x:auto")


def folded(title: str, html: str) -> str:
    return (
        f'<details><summary style="cursor:pointer;display:list-item;{MUTED}">{escape(title)}</summary>{html}</details>'
    )


def bar(share: float, colour: str, height: int) -> str:
    filled = f'<div style="width:{share:.1%};height:100%;background:{colour}"></div>'
    track = f"height:{height}px;margin:4px 0;border-radius:4px;overflow:hidden;background:{FAINT}"
    return f'<div style="{track}">{filled}</div>'


def facts(named: Iterable[tuple[str, str]]) -> str:
    return row((f"<div>{muted(name)}{text(value, 'font-weight:600')}</div>" for name, value in named), gap="6px 28px")


def embedded(content: bytes, kind: str, style: str, description: str = "") -> str:
    source = f"data:image/{kind};base64,{base64.b64encode(content).decode()}"
    return f'<img src="{source}" alt="{escape(description)}" style="display:block;margin:0;{style}">'


def picture(image: Image.Image, largest: int) -> str:
    thumbnail = image.copy()
    thumbnail.thumbnail((largest, largest))
    return embedded(_jpeg(thumbnail), "jpeg", f"width:100%;border-radius:4px;outline:1px solid {FAINT}")


def framed(image: Image.Image) -> str:
    """In the middle of a square, so that pictures of all shapes line up."""
    frame = f"aspect-ratio:1;display:flex;border-radius:4px;overflow:hidden;background:{FAINT}"
    return f'<div style="{frame}">{embedded(_jpeg(image), "jpeg", "width:100%;object-fit:contain")}</div>'


def tiled(images: Sequence[Image.Image]) -> Image.Image:
    """Images of one size in reading order, reduced so that together they take no more room than one."""
    columns = math.ceil(math.sqrt(len(images)))
    (width, height), rows = images[0].size, math.ceil(len(images) / columns)
    sheet = Image.new("RGB", (columns * width, rows * height), "white")
    for number, image in enumerate(images):
        sheet.paste(image, (number % columns * width, number // columns * height), image.convert("RGBA"))
    return sheet.reduce(columns)


def _jpeg(image: Image.Image) -> bytes:
    if image.mode == "RGBA":
        image = Image.alpha_composite(Image.new("RGBA", image.size, "#cccccc"), image).convert("RGB")
    image.save(encoded := io.BytesIO(), "JPEG", quality=88, subsampling=0)
    return encoded.getvalue()


def figure(image: Image.Image, *caption_lines: str, largest: int) -> str:
    caption = "".join(map(text, caption_lines))
    return f'<div style="width:{largest}px;font-size:85%">{picture(image, largest)}{caption}</div>'


def row(items: Iterable[str], gap: str = "8px") -> str:
    return f'<div style="display:flex;flex-wrap:wrap;gap:{gap};margin:6px 0">{"".join(items)}</div>'


def grid(cells: Iterable[str], columns: int, width: int) -> str:
    """The columns narrow with the page, and then it scrolls."""
    layout = f"display:grid;grid-template-columns:repeat({columns},minmax(76px,{width}px));gap:2px 6px"
    return f'<div style="{layout};margin:6px 0;padding:1px;overflow-x:auto">{"".join(cells)}</div>'


def cell(heading: str, colour: str = "") -> str:
    marked = f";color:{colour};border-bottom:3px solid {colour}" if colour else ""
    return text(heading, f"align-self:end;font-size:85%;font-weight:600{marked}")


def title(content: str) -> str:
    return text(content, "font-size:120%;font-weight:600")


def table(rows: Sequence[Sequence[str]]) -> str:
    """The first row is the heading."""
    style = f"padding:2px 0;border-bottom:1px solid {FAINT}"
    cells = [text(each, f"{style};font-weight:600") for each in rows[0]]
    cells += [text(each, style) for row in rows[1:] for each in row]
    return grid(cells, len(rows[0]), 260)
