"""Connecting Google Drive for a notebook's runs, and making sure at the end that it has them."""

import os
from pathlib import Path

from nbkit.errors import Error, some_of
from nbkit.storage import drive as drive_paths
from nbkit.storage.outbox import every_outbox, outbox_of


def connect_drive() -> Path:
    """Mount Google Drive where there is one, and return the folder in which to keep runs."""
    try:
        from google.colab import drive

        # After a mount has dropped, Colab may still take it for mounted.
        was_dropped = os.path.ismount(drive_paths.MOUNT) and not drive_paths.is_mounted()
        drive.mount(str(drive_paths.MOUNT), **({"force_remount": True} if was_dropped else {}))
    except (ImportError, NotImplementedError):
        pass  # Not Colab. Kaggle has the module, but cannot mount.
    except Exception as error:  # A declined consent has no exception class of its own.
        print(f"WARNING: Drive is not connected ({error}), so runs will be lost when this runtime ends.")
        print("Run this cell again to connect it.")
    print(f"Runs are kept in {runs_folder()}")
    return runs_folder()


def flush_drive() -> None:
    """Wait until Google Drive has uploaded everything. That unmounts it, so do it last."""
    if not drive_paths.is_available():
        print("This is not Colab, so there is no Drive to flush.")
        return
    if not drive_paths.is_mounted():
        raise Error("Drive is not connected, so nothing can be flushed. Run nbkit.connect_drive() first.")
    from google.colab import drive

    # This one also holds what an earlier kernel of this runtime kept on the local disk.
    whole_drive = outbox_of(drive_paths.MOUNT)
    for outbox in every_outbox():
        outbox.wait()
    whole_drive.deliver_kept()
    if kept := whole_drive.kept():
        raise Error(
            f"Do not close this tab: Drive has not taken {some_of(kept, most=3)} ({whole_drive.trouble}). "
            "Make room on Drive, empty its Trash, and run this cell again."
        )
    print("Waiting for Drive to upload everything. Keep this tab open.", flush=True)
    try:
        drive.flush_and_unmount()
    except Exception as error:  # It has no exception class of its own.
        raise Error(f"Drive did not finish uploading ({error}). Keep this tab open, and run this cell again.") from None
    print("Drive has everything, and is now unmounted. You can close this tab.")


def runs_folder() -> Path:
    return drive_paths.MOUNT / "MyDrive" / "nbkit" if drive_paths.is_mounted() else Path("runs").absolute()
