"""Where Colab mounts Google Drive."""

from pathlib import Path

from nbkit.errors import Error

MOUNT = Path("/content/drive")


def is_mounted() -> bool:
    return (MOUNT / "MyDrive").is_dir()


def require_connected(folder: Path) -> None:
    """A folder made under the mount before mounting would block it, and vanish with the runtime."""
    if folder.is_relative_to(MOUNT) and not is_mounted():
        raise Error(f"{folder} is on Google Drive, which is not connected. Run nbkit.connect_drive() first.")
