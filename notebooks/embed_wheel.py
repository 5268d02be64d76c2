"""Write copies of the notebooks that carry nbkit's wheel, so that uploading one file to Colab is enough."""

import argparse
import base64
import re
from pathlib import Path

import nbformat

LINE = 4096

UNPACK = '''\
# @title nbkit, packed into this notebook
import base64
import tempfile
from pathlib import Path

WHEEL = Path(tempfile.mkdtemp(), {name!r})
_ = WHEEL.write_bytes(base64.b64decode("""
{content}
"""))'''


def embed(notebook_file: Path, wheel: Path, folder: Path) -> Path:
    notebook = nbformat.read(notebook_file, as_version=4)
    (position,) = (number for number, cell in enumerate(notebook.cells) if cell.id == "set-up")
    set_up = notebook.cells[position]
    set_up.source = re.sub(r"(?m)^SOURCE = .*\n#.*", "SOURCE = str(WHEEL)", set_up.source)
    encoded = base64.b64encode(wheel.read_bytes()).decode()
    content = "\n".join(encoded[start : start + LINE] for start in range(0, len(encoded), LINE))
    hidden = {"cellView": "form", "jupyter": {"source_hidden": True}}
    unpack = nbformat.v4.new_code_cell(UNPACK.format(name=wheel.name, content=content), id="wheel", metadata=hidden)
    notebook.cells.insert(position, unpack)
    folder.mkdir(parents=True, exist_ok=True)
    nbformat.write(notebook, folder / notebook_file.name)
    return folder / notebook_file.name


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("wheel", type=Path)
    parser.add_argument("folder", type=Path)
    arguments = parser.parse_args()
    for file in sorted(Path(__file__).parent.glob("*.ipynb")):
        print(embed(file, arguments.wheel, arguments.folder))
