"""Where a notebook keeps its runs, connecting Google Drive, and making sure at the end that the place has them."""

import os
import shutil
from collections.abc import Iterable
from pathlib import Path
from typing import Literal

from nbkit import network, runtime
from nbkit.errors import Error, some_of
from nbkit.events import say, warning
from nbkit.storage import drive
from nbkit.storage.checkpoints import CHECKPOINTS
from nbkit.storage.files import writing
from nbkit.storage.uploader import Uploader, all_uploaders
from nbkit.storage.writer import all_writers, writer_of

KAGGLE_WORKING = Path("/kaggle/working")
JOB_PATIENCE_SECONDS = 15 * 60
# The runs folder on the Hub, if that was connected last.
_on_hub: Path | None = None
# Whether the user has chosen that. Otherwise a Drive that is missing at the end has dropped, and may lack files.
_goes_without_drive = False


def connect_drive(*, mount: Literal["try", "require", "skip"] = "try") -> Path:
    """Mount Google Drive where there is one, and return the folder in which to keep runs.

    If Colab cannot mount it, "try" warns and "require" raises. "skip" does not ask for it.
    """
    global _goes_without_drive, _on_hub
    if mount not in ("try", "require", "skip"):
        raise Error(f'mount is {mount!r}. It must be "try", "require" or "skip".')
    lacks_drive = runtime.is_colab() and not drive.is_mounted()
    if mount == "try":
        # Those two mean that this is not Colab. Kaggle has the module, but cannot mount.
        if (failure := _mount()) and not isinstance(failure, ImportError | NotImplementedError):
            print(f"WARNING: Drive is not connected ({failure}), so runs will be lost when this runtime ends.")
            print("Run this cell again to connect it.")
    elif lacks_drive and mount == "require":
        mount_or_raise()
    elif lacks_drive:
        print("WARNING: Drive is not connected, so runs will be lost when this runtime ends.")
    _goes_without_drive, _on_hub = lacks_drive and mount == "skip", None
    print(f"Runs are kept in {runs_folder()}")
    if runtime.is_kaggle():
        print(_what_kaggle_keeps())
    return runs_folder()


def keep_runs_in(folder: Path) -> None:
    """For a runs folder on the Hub."""
    global _on_hub
    _on_hub = folder


def flush_drive() -> None:
    """Wait until Google Drive, or the Hub, has everything. Colab unmounts Drive for that, and this mounts it again."""
    if not _flush_hub():
        return
    if _on_hub and not drive.is_mounted():
        print("Hugging Face has everything. You can close this tab.", flush=True)
        return
    if not runtime.is_colab():
        print("This is not Colab, so there is no Drive to flush.")
        if runtime.is_kaggle():
            print(_what_kaggle_keeps())
        return
    if not drive.is_mounted():
        if _goes_without_drive:
            print("WARNING: Drive is not connected, so download your exports before this runtime ends.")
            return
        raise Error("Drive is not connected, so nothing can be flushed. Run nbkit.connect_drive() first.")
    from google.colab import drive as colab_drive

    # This one also holds what an earlier kernel of this runtime kept on the local disk.
    whole_drive = writer_of(drive.MOUNT)
    for writer in all_writers():
        writer.wait()
    whole_drive.retry_unsent()
    if kept := whole_drive.unsent():
        raise Error(
            f"Do not close this tab: Drive has not taken {some_of(kept, most=3)} ({whole_drive.failure}). "
            "Make room on Drive, empty its Trash, and run this cell again."
        )
    print("Waiting for Drive to upload everything. Keep this tab open.", flush=True)
    try:
        colab_drive.flush_and_unmount()
    except Exception as error:  # It has no exception class of its own.
        raise Error(f"Drive did not finish uploading ({error}). Keep this tab open, and run this cell again.") from None
    print("Drive has everything. You can close this tab.", flush=True)
    # The form, the gallery and the download buttons all work on Drive.
    if failure := _mount():
        print(
            f"Drive did not connect again ({failure}). Nothing is lost, and your exports are at drive.google.com. "
            "To go on here, press Run all."
        )


def wait_for_uploads(run: Path) -> None:
    """Before a runtime is given up. It does nothing for a run that is kept on this machine."""
    if writer_of(run).on_hub or (runtime.is_colab() and drive.is_on_drive(run)):
        flush_drive()


def keep_in_output(run: Path, paths: Iterable[Path]) -> None:
    """A Kaggle job's output is its working folder, which has no run that is kept on the Hub."""
    if not runtime.is_kaggle_job() or run.is_relative_to(KAGGLE_WORKING):
        return
    for path in paths:
        _copy_to_output(run, path)
    say(f"The gallery and the exports are also in this version's output, under {run.name}.")


def runs_folder() -> Path:
    return _on_hub or (drive_folder() if drive.is_mounted() else Path("runs").absolute())


def drive_folder() -> Path:
    return drive.MOUNT / "MyDrive" / "nbkit"


def _flush_hub() -> bool:
    """Returns whether it has everything."""
    for writer in all_writers():
        if writer.on_hub:
            writer.flush()
    # Nobody can run a job's cell again.
    patience = JOB_PATIENCE_SECONDS if runtime.is_kaggle_job() else network.LONGEST_WAIT
    for uploader in (failing := [each for each in all_uploaders() if not each.wait(patience)]):
        if not runtime.is_kaggle_job():
            raise Error(
                f"Do not close this tab: {uploader.mirror.bucket.name} lacks "
                f"{some_of(uploader.mirror.unsent(), most=3) or 'a change'}. {uploader.failure} Run this cell again."
            )
        _rescue(uploader)
    return not failing


def _rescue(uploader: Uploader) -> None:
    """An error might cost the job its output, which is then the only place for these."""
    for name in uploader.mirror.unsent():
        if (path := uploader.mirror.root / name).parent.name == CHECKPOINTS:
            _copy_to_output(path.parents[1], path)
    say(
        warning(
            f"the newest files are not on the Hub. {uploader.failure} The checkpoints that it lacks are in this "
            "version's output: to carry on from one, give it as branch_from."
        )
    )


def _copy_to_output(run: Path, path: Path) -> None:
    with writing(copy := KAGGLE_WORKING / run.name / path.parent.name / path.name):
        copy.parent.mkdir(parents=True, exist_ok=True)
        if path.is_dir():
            shutil.copytree(path, copy, dirs_exist_ok=True)
        else:
            shutil.copy(path, copy)


def _mount() -> Exception | None:
    """Returns the failure, if there is one."""
    try:
        from google.colab import drive as colab_drive

        # After a mount has dropped, Colab may still take it for mounted.
        was_dropped = os.path.ismount(drive.MOUNT) and not drive.is_mounted()
        colab_drive.mount(str(drive.MOUNT), **({"force_remount": True} if was_dropped else {}))
    except Exception as error:  # A declined consent has no exception class of its own.
        return error
    return None


def mount_or_raise() -> None:
    cause = _mount() or f"there is no MyDrive in {drive.MOUNT}"
    if not drive.is_mounted():
        raise Error(
            f"Google Drive did not connect ({cause}). Press Run all to try again, and allow all that Colab asks for. "
            'Or tick WITHOUT_DRIVE (in code, mount="skip"), to go on with runs that are lost when this runtime ends.'
        )


def _what_kaggle_keeps() -> str:
    if not runs_folder().is_relative_to(KAGGLE_WORKING):
        return f"WARNING: Kaggle keeps nothing outside {KAGGLE_WORKING}, so runs will be lost when this session ends."
    if runtime.is_kaggle_job():
        return (
            f"Kaggle keeps {KAGGLE_WORKING} as this version's output, and nothing else. "
            "The next version starts without it, and so does not carry on from these runs, unless you name a HUB."
        )
    return (
        "Kaggle has no Drive. Runs are lost when this session ends, unless you name a HUB, or set Session options > "
        "Persistence to Files only. Even then a crash can lose them, so download your exports. "
        f"Nothing outside {KAGGLE_WORKING} is kept, so each session downloads its model again."
    )
