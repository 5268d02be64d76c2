"""A stand-in for Colab's Drive mount, with the ways in which it fails."""

import errno
import io
import threading
from pathlib import Path


class Drive:
    def __init__(self, mount, monkeypatch):
        self.mount, self.top = mount, mount / "MyDrive"
        self.top.mkdir(parents=True)
        self.fault = None
        self.answers = threading.Event()
        self.answers.set()
        real_open = Path.open

        def open_on_drive(path, mode="r", *args, **kwargs):
            if "w" in mode and path.is_relative_to(mount):
                assert self.answers.wait(60)
                if self.fault == "full":
                    raise OSError(errno.ENOSPC, "No space left on device")
                if self.fault == "silent":
                    real_open(path, mode).close()
                    return io.BytesIO()
            return real_open(path, mode, *args, **kwargs)

        monkeypatch.setattr(Path, "open", open_on_drive)

    def fail(self, fault):
        self.fault = fault
        if fault == "unmounted":
            self.mount.rename(self.mount.with_name("away"))
        elif fault == "hanging":
            self.answers.clear()

    def recover(self):
        if self.fault == "unmounted":
            assert not self.mount.exists(), "a folder at the mount point blocks the mount"
            self.mount.with_name("away").rename(self.mount)
        self.fault = None
        self.answers.set()
