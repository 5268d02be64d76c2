"""The direction of imports, counting those inside functions and under TYPE_CHECKING."""

import ast
import subprocess
import sys
from graphlib import TopologicalSorter
from pathlib import Path

import pytest

import nbkit

# A module may import from its own line and from the lines below it. docs/architecture.md has the same list.
LAYERS = [
    ["__main__", "worker", "check", "demo.__main__", "demo.pretrain", "demo.tiny_models"],
    [""],
    ["notebook", "terminal"],
    ["importers"],
    ["trainer", "pipeline", "captioning"],
    ["results"],
    ["export"],
    ["training"],
    ["memory"],
    ["data"],
    ["objectives"],
    ["model"],
    ["adapters"],
    ["families"],
    ["loading"],
    ["numerics"],
    ["storage"],
    ["config"],
    ["demo"],
    ["network", "markup"],
    ["runtime", "events", "interrupts", "seeds", "errors", "text", "workarounds"],
]
# Config.from_file and a gallery stay where users find them, and each reaches an edge when it is used.
LAZY = {"nbkit.config.schema": {"nbkit.importers"}, "nbkit.results": {"nbkit.notebook.gallery"}}
ROOT = Path(nbkit.__file__).parent
FILES = {
    ".".join(path.relative_to(ROOT.parent).with_suffix("").parts).removesuffix(".__init__"): path
    for path in ROOT.rglob("*.py")
}


def imports_of(module):
    found = set()
    for node in ast.walk(ast.parse(FILES[module].read_text())):
        if isinstance(node, ast.Import):
            found |= {alias.name for alias in node.names}
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, f"{module} has a relative import"
            names = (f"{node.module}.{alias.name}" for alias in node.names)
            found |= {name if name in FILES else node.module for name in names}
    return found - LAZY.get(module, set())


def depth_of(module):
    name = module.removeprefix("nbkit").lstrip(".")
    return next(depth for depth, layer in enumerate(LAYERS) if name in layer or name.partition(".")[0] in layer)


def test_imports_point_down():
    edges = [(module, other) for module in FILES for other in imports_of(module) & FILES.keys()]
    assert len(edges) > 100
    assert [(module, other) for module, other in edges if depth_of(other) < depth_of(module)] == []


def test_there_is_no_circle():
    order = TopologicalSorter({module: imports_of(module) & FILES.keys() for module in FILES}).static_order()
    assert set(order) == FILES.keys()


def test_only_the_notebook_imports_widgets():
    importers = {module for module in FILES if "ipywidgets" in imports_of(module)}
    assert importers and all(module.startswith("nbkit.notebook.") for module in importers)


def imported_by(program, folder):
    script = f"import sys; sys.path.insert(0, {str(ROOT.parent)!r}); import nbkit; {program}; print(*sys.modules)"
    output = subprocess.run([sys.executable, "-c", script], cwd=folder, check=True, capture_output=True, text=True)
    return set(output.stdout.splitlines()[-1].split())


@pytest.mark.slow
def test_training_from_python_imports_neither_widgets_nor_an_importer(tmp_path):
    config = "nbkit.Config(model='demo', data='demo', output='run', steps=1, sample_steps=1)"
    imported = imported_by(f"(t := nbkit.Trainer({config})).run(); t.gallery.suggested; t.download()", tmp_path)
    assert "nbkit.trainer" in imported and imported.isdisjoint({"ipywidgets", "nbkit.notebook", "nbkit.importers"})


def test_the_form_and_its_preview_import_neither_torch_nor_an_importer(tmp_path):
    imported = imported_by("nbkit.read_data(nbkit.Form().config)._repr_mimebundle_()", tmp_path)
    assert "ipywidgets" in imported and imported.isdisjoint({"torch", "nbkit.importers"})
