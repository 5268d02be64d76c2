"""Whether downloads fit on this machine's disks, before any of them begins."""

import math
import shutil
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path

from nbkit.errors import Error

MB = 10**6


def require_room(sizes: Mapping[Path, int]) -> None:
    """`sizes` has the bytes that each file, or folder, is yet to get."""
    by_disk: dict[int, list[tuple[Path, int]]] = defaultdict(list)
    for path, size in sizes.items():
        folder = next(folder for folder in path.absolute().parents if folder.exists())
        by_disk[folder.stat().st_dev].append((folder, size))
    for files in by_disk.values():
        folder, needed = files[0][0], sum(size for _, size in files)
        if (disk := shutil.disk_usage(folder)).total and disk.free < needed:
            raise Error(
                f"The disk is too full: the download needs {math.ceil(needed / MB):,} MB in {folder}, which has "
                f"{disk.free // MB:,} MB free. Delete other models, or set HF_HOME and XDG_CACHE_HOME to a larger "
                "disk, and run this again."
            )
