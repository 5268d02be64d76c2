"""Stand-ins for Colab and Kaggle, for a notebook's kernel to call before its first cell. nbkit may not be installed."""

import os
import shutil
import signal
import sys
from contextlib import ExitStack
from importlib import import_module
from importlib.machinery import ModuleSpec, PathFinder
from importlib.util import find_spec, module_from_spec
from pathlib import Path

# What the user was asked for, in order.
asked = []
secrets = {}
_until_the_kernel_ends = ExitStack()


def pretend_colab(mount, failure=None):
    """Drive is the folder `mount`, which is away until it is mounted. With a `failure`, mounting raises that.

    The folder "flushed" beside it has what was there at the last flush.
    """
    mount = Path(mount)
    away = mount.with_name("unmounted")
    if mount.exists():
        mount.rename(away)

    def mount_drive(where, force_remount=False):
        assert where in ("/content/drive", str(mount))
        asked.append("Drive")
        if failure:
            raise failure
        if not mount.exists():
            (away / "MyDrive").mkdir(parents=True, exist_ok=True)
            away.rename(mount)

    def flush_and_unmount():
        shutil.copytree(mount, mount.with_name("flushed"), dirs_exist_ok=True)
        mount.rename(away)

    def get_secret(name):
        asked.append(name)
        if name not in secrets:
            raise KeyError(f"Secret {name} does not exist.")
        return secrets[name]

    if not find_spec("google"):
        sys.modules["google"] = module_from_spec(ModuleSpec("google", None, is_package=True))
    _add_module("google.colab")
    _add_module("google.colab.drive", mount=mount_drive, flush_and_unmount=flush_and_unmount)
    # huggingface_hub catches these by name.
    _add_module("google.colab.errors", Error=LookupError)
    _add_module("google.colab.userdata", get=get_secret, SecretNotFoundError=KeyError, NotebookAccessError=OSError)
    os.environ["COLAB_RELEASE_TAG"] = "stand-in"
    sys.meta_path.insert(0, _MovesTheMount(mount))


def pretend_kaggle():
    """Kaggle has Colab's module and variable too."""
    pretend_colab(Path("no-drive").absolute(), NotImplementedError("Mounting drive is unsupported here."))
    os.environ["KAGGLE_KERNEL_RUN_TYPE"] = "Interactive"


def give_kaggle_a_secret(folder, token):
    """Kaggle's module works in any process of a session, and so must be a file."""
    code = f"class UserSecretsClient:\n    def get_secret(self, name):\n        return {{'HF_TOKEN': {token!r}}}[name]"
    Path(folder, "kaggle_secrets.py").write_text(code)
    sys.path.append(folder)


def pretend_t4():
    """This one needs nbkit, so it comes after the set-up cell."""
    from tests.support.t4 import simulated_t4

    _until_the_kernel_ends.enter_context(simulated_t4())


def die_in_a_step_once_there_is(folder, pattern):
    """As a runtime does that Colab takes away: with no warning, and perhaps halfway through a write."""
    from torch.optim.optimizer import register_optimizer_step_pre_hook

    def die(*_):
        if any(Path(folder).glob(pattern)):
            os.kill(os.getpid(), signal.SIGKILL)

    register_optimizer_step_pre_hook(die)


def die_once_uploaded(runs, pattern):
    """In the step after the one that wrote such a file, once the Hub has it."""
    from torch.optim.optimizer import register_optimizer_step_pre_hook

    from nbkit.storage.writer import all_writers

    def wait(*_):
        for writer in all_writers():
            writer.wait()
            if writer.on_hub and any(runs.glob(pattern)):
                writer.on_hub.wait()

    register_optimizer_step_pre_hook(wait)
    die_in_a_step_once_there_is(runs, pattern)


def _add_module(name, **contents):
    """With a spec, because accelerate looks for one."""
    module = sys.modules[name] = module_from_spec(ModuleSpec(name, None, is_package=True))
    vars(module).update(contents)
    parent, _, child = name.rpartition(".")
    setattr(import_module(parent), child, module)


class _MovesTheMount:
    """Tests cannot write to /content, so this tells nbkit of the other folder as it is imported."""

    def __init__(self, mount):
        self.mount = mount

    def find_spec(self, name, path, target=None):
        if name != "nbkit.storage.drive":
            return None
        spec = PathFinder.find_spec(name, path)
        execute = spec.loader.exec_module

        def execute_and_move(module):
            execute(module)
            module.MOUNT = self.mount

        spec.loader.exec_module = execute_and_move
        return spec
