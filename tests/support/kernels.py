"""Notebooks in real kernels, and the checkouts, repositories and environments that they install nbkit from and to."""

import os
import shutil
import site
import subprocess
import sys
import venv
import zipfile
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, HTTPServer
from importlib import metadata
from pathlib import Path
from threading import Thread

import nbformat
from jupyter_client import AsyncKernelManager
from nbclient import NotebookClient

PROJECT = Path(__file__).parents[2]
NAMES = ("train_lora", "finetune", "distill_lcm", "review")
# pip reads the last of these the wrong way round: 0 turns isolation off.
OFFLINE_PIP = {"PIP_NO_INDEX": "1", "PIP_NO_CACHE_DIR": "1", "PIP_RETRIES": "0", "PIP_NO_BUILD_ISOLATION": "0"}
# What requirements.txt has, and neither Colab nor Kaggle starts with.
NOT_PREINSTALLED = ("bitsandbytes", "chardetng-py", "gguf", "pillow-heif", "schedulefree")


def write_wheel(folder, name, version, *requirements):
    """Of one empty module."""
    folder.mkdir(exist_ok=True)
    needs = "".join(f"Requires-Dist: {requirement}\n" for requirement in requirements)
    info = f"{name}-{version}.dist-info"
    with zipfile.ZipFile(path := folder / f"{name}-{version}-py3-none-any.whl", "w") as wheel:
        wheel.writestr(f"{name}.py", "")
        wheel.writestr(f"{info}/METADATA", f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n{needs}")
        wheel.writestr(f"{info}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n")
        wheel.writestr(f"{info}/RECORD", "".join(f"{file},,\n" for file in [*wheel.namelist(), f"{info}/RECORD"]))
    return path


def copy_checkout(folder):
    for name in ("nbkit", "notebooks"):
        shutil.copytree(PROJECT / name, folder / name, ignore=shutil.ignore_patterns("__pycache__", "runs"))
    for name in ("pyproject.toml", "requirements.txt", "README.md", ".gitignore"):
        shutil.copy(PROJECT / name, folder)
    return folder


def git(folder, *arguments):
    command = ["git", "-c", "user.name=test", "-c", "user.email=test@example.invalid", "-c", "commit.gpgsign=false"]
    return subprocess.run([*command, *arguments], cwd=folder, check=True, capture_output=True, text=True).stdout.strip()


class GitHub:
    """A bare repository with the project on its main branch, and the workflow that runs there."""

    def __init__(self, folder):
        self.folder, self.remote, self.checkout = folder, folder / "server/someone/fork", folder / "author"
        self.remote.mkdir(parents=True)
        git(self.remote, "init", "--bare", "--initial-branch=main")
        git(copy_checkout(self.checkout), "init", "--initial-branch=main")
        self.push()

    def push(self):
        git(self.checkout, "add", ".")
        git(self.checkout, "commit", "--allow-empty", "-m", "A change")
        git(self.checkout, "push", self.remote, "main")
        self.commit = git(self.checkout, "rev-parse", "HEAD")

    def run_workflow(self, origin=None, **variables):
        """In a new shallow clone, as on GitHub."""
        shutil.rmtree(runner := self.folder / "runner", ignore_errors=True)
        git(self.folder, "clone", "--depth=1", self.remote.as_uri(), runner)
        if origin:
            git(runner, "remote", "set-url", "origin", origin)
        environment = os.environ | {
            "GITHUB_SERVER_URL": (self.folder / "server").as_uri(),
            "GITHUB_REPOSITORY": "someone/fork",
            "GITHUB_SHA": self.commit,
        }
        command = [sys.executable, "notebooks/publish.py"]
        return subprocess.run(command, cwd=runner, env=environment | variables, capture_output=True, text=True)

    def published(self, file):
        return git(self.remote, "show", f"published:{file}")


@contextmanager
def private_repository():
    """The URL, with a token in it, of a server that refuses that token."""

    class Refuses(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_error(401)

    with HTTPServer(("127.0.0.1", 0), Refuses) as server:
        Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield f"http://ghs_secret@127.0.0.1:{server.server_port}/someone/fork"
        finally:
            server.shutdown()


class Machine:
    """A folder outside any checkout, and a new environment with the libraries and these helpers, but no nbkit."""

    def __init__(self, folder, without=()):
        self.folder, self.python = folder / "working", folder / "environment/bin/python"
        (self.folder / "nbkit").mkdir(parents=True)  # must not be mistaken for the package
        venv.create(folder / "environment", symlinks=True)
        self.packages = next(folder.glob("environment/lib/*/site-packages"))
        # Outside the environment, where pip removes nothing.
        (libraries := folder / "libraries").mkdir()
        hidden = {file.parts[0] for name in without for file in metadata.files(name)}
        for entry in Path(site.getsitepackages()[0]).iterdir():
            if entry.name not in hidden:
                (libraries / entry.name).symlink_to(entry)
        (self.packages / "libraries.pth").write_text(str(libraries))
        (self.packages / "tests").mkdir()
        (self.packages / "tests/__init__.py").touch()  # or IPython 7's own folder of tests is found first
        (self.packages / "tests/support").symlink_to(PROJECT / "tests/support")

    def installed(self):
        """What pip has added, or put in front of a library."""
        return {each.name.replace("_", "-"): each.version for each in metadata.distributions(path=[str(self.packages)])}

    def kernel(self, first="", **variables):
        return kernel(self.folder, first, self.python, **variables)


def read(name, folder=PROJECT / "notebooks"):
    return nbformat.read(folder / f"{name}.ipynb", 4)


def edit(notebook, old, new):
    (cell,) = (cell for cell in notebook.cells if cell.cell_type == "code" and old in cell.source)
    cell.source = cell.source.replace(old, new)
    return notebook


def up_to(notebook, last):
    del notebook.cells[[cell.id for cell in notebook.cells].index(last) + 1 :]
    return notebook


@contextmanager
def kernel(folder, first="", python=sys.executable, has_index=False, **variables):
    """A kernel in `folder` that has run the code `first`. Its pip reaches the package index only if it `has_index`."""
    manager = AsyncKernelManager(kernel_name="python3")
    manager.kernel_spec.argv = [str(python), "-m", "ipykernel_launcher", "-f", "{connection_file}"]
    client = Kernel(nbformat.v4.new_notebook(), km=manager, timeout=900)
    environment = dict(os.environ)
    if not has_index:
        # No request leaves this machine, by a proxy either.
        environment = {name: value for name, value in os.environ.items() if not name.lower().endswith("_proxy")}
        environment |= OFFLINE_PIP
    environment.pop("PYTHONPATH", None)
    environment |= {name: str(value) for name, value in variables.items()}
    with client.setup_kernel(cwd=folder, env=environment, cleanup_kc=True):
        client.run(first)
        yield client


class Kernel(NotebookClient):
    watch = None

    def run_all(self, notebook, watch=None):
        """What each cell showed, by its id. `watch` is given the text of each message, until it returns True."""
        self.nb, self.watch = notebook, watch
        self.reset_execution_trackers()
        for index, cell in enumerate(notebook.cells):
            self.execute_cell(cell, index)
        return {cell.id: str(cell.get("outputs")) for cell in notebook.cells} | {"widgets": str(self.widget_state)}

    def run(self, code):
        """What it printed."""
        cell = nbformat.v4.new_code_cell(code)
        self.run_all(nbformat.v4.new_notebook(cells=[cell]))
        return "".join(output.get("text", "") for output in cell.outputs).strip()

    def send_signal(self, number):
        os.kill(self.km.provisioner.pid, number)

    def process_message(self, message, cell, index):
        if self.watch and self.watch(str(message["content"])):
            self.watch = None
        return super().process_message(message, cell, index)
