"""Where Colab mounts Google Drive."""

from pathlib import Path

MOUNT = Path("/content/drive")


def is_mounted() -> bool:
    return (MOUNT / "MyDrive").is_dir()
