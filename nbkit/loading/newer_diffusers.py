"""Models that are newer than the installed diffusers.

Upgrading would need a restart, a newer huggingface_hub, and trust in a release that no other family has met here. So
one tested release is unpacked into the cache, and only modules that the installed one lacks are taken from there.
"""

import subprocess
import sys
from collections.abc import Mapping
from pathlib import Path

from diffusers.utils.import_utils import compare_versions

from nbkit.errors import Error
from nbkit.events import say
from nbkit.runtime import machine_folder
from nbkit.storage.files import replacing_folder
from nbkit.workarounds import borrow_classes

RELEASE, OLDEST_HOST = "0.43.0", "0.39"


def can_borrow() -> bool:
    return compare_versions("diffusers", ">=", OLDEST_HOST)


def borrow(classes: Mapping[str, str], title: str) -> None:
    """`classes` has the module of each, within diffusers."""
    if not (folder := machine_folder(f"diffusers-{RELEASE}")).is_dir():
        say(f"{title} needs parts of diffusers {RELEASE}, which go into {folder}. The installed release stays.")
        _unpack(folder, title)
    borrow_classes(folder / "diffusers", classes)


def _unpack(folder: Path, title: str) -> None:
    with replacing_folder(folder) as partial:
        options = ["--no-deps", "--no-compile", "--only-binary=:all:", f"--target={partial}"]
        command = [sys.executable, "-m", "pip", "install", *options, f"diffusers=={RELEASE}"]
        # What pip says may hold an index's password.
        if subprocess.run(command, capture_output=True).returncode:
            raise Error(
                f"{title} needs diffusers {RELEASE}, which pip could not download. Check the connection, and run this "
                "again. Or upgrade diffusers before it is imported."
            )
