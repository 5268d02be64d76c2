"""Where a notebook keeps its runs."""

from pathlib import Path

from nbkit.storage import drive as drive_paths


def connect_drive() -> Path:
    """Mount Google Drive where there is one, and return the folder in which to keep runs."""
    try:
        from google.colab import drive

        drive.mount(str(drive_paths.MOUNT))
    except (ImportError, NotImplementedError):
        pass  # Not Colab. Kaggle has the module, but cannot mount.
    except Exception as error:  # A declined consent has no exception class of its own.
        print(f"WARNING: Drive is not connected ({error}), so runs will be lost when this runtime ends.")
        print("Run this cell again to connect it.")
    print(f"Runs are kept in {runs_folder()}")
    return runs_folder()


def runs_folder() -> Path:
    return drive_paths.MOUNT / "MyDrive" / "nbkit" if drive_paths.is_mounted() else Path("runs").absolute()
