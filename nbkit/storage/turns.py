"""Whose turn it is to write a run folder, and how far the run had come.

Drive has no locks. A trainer leaves a receipt when it takes over, and another for each checkpoint. Only a receipt's
name matters. It tells an older trainer to stop, and tells the next one of a checkpoint that never arrived.
"""

import time
from contextlib import suppress

from nbkit.storage.checkpoints import Checkpoints
from nbkit.storage.files import PARTIAL, listed
from nbkit.storage.outbox import Outbox
from nbkit.storage.stamps import Stamp, stamped

RECEIPTS, SUFFIX = "receipts", ".txt"
_CONTENT = b"This file's name tells nbkit which trainer has the folder, and which checkpoint is the newest.\n"


def stamps_in(outbox: Outbox) -> list[Stamp]:
    """Of every checkpoint and receipt, newest first."""
    checkpoints = Checkpoints(outbox)
    with checkpoints.reading():
        found = [*stamped(outbox.listed(RECEIPTS), SUFFIX), *checkpoints.files()]
    return sorted((stamp for stamp, _ in found), reverse=True)


class Turn:
    """One trainer's. `seen` is what the folder held when that trainer read it."""

    def __init__(self, outbox: Outbox, seen: list[Stamp]) -> None:
        self._outbox = outbox
        # The clock orders trainers that cannot see each other's files yet, and the files do where clocks disagree.
        self.number = max(time.time_ns() // 10**6, seen[0].turn + 1 if seen else 0)
        self.is_over = False

    def begin(self, last_save: Stamp) -> None:
        self._outbox.then(self._clear_partial_files)
        self.leave_receipt(Stamp(self.number, last_save.save, last_save.step))

    def leave_receipt(self, stamp: Stamp) -> None:
        self._outbox.send_chunks(f"{RECEIPTS}/{stamp}{SUFFIX}", lambda: [_CONTENT], len(_CONTENT), wanted=self.lasts)
        self._outbox.then(self._clear_receipts)

    def lasts(self) -> bool:
        """Looks in the run folder, which may hang, so this belongs in the outbox's thread."""
        with suppress(OSError):
            receipts = stamped(listed(self._outbox.folder / RECEIPTS), SUFFIX)
            self.is_over |= any(stamp.turn > self.number for stamp, _ in receipts)
        return not self.is_over

    def _clear_receipts(self) -> None:
        for folder in (self._outbox.folder, self._outbox.local):
            with suppress(OSError):
                for _, path in stamped(listed(folder / RECEIPTS), SUFFIX)[1:]:
                    path.unlink()

    def _clear_partial_files(self) -> None:
        """A process that was killed in a write leaves one, which can be as large as a checkpoint."""
        for folder in (self._outbox.folder, self._outbox.local):
            with suppress(OSError):
                for path in folder.glob(f"*/.*{PARTIAL}"):
                    if path.is_file():
                        path.unlink()
