"""Drive reads a file back from its cache, long before it has gone up. What is kept meanwhile, and what is said."""

import os
import re
import time

import pytest

import nbkit
from nbkit.events import redirected
from nbkit.notebook.display import Page
from nbkit.storage.checkpoints import prune
from nbkit.storage.writer import writer_of
from tests.support.widgets import text_of

TIMEOUT = "2026-01-01T10:00:00.000Z [E] QueryManager timed out for /MyDrive/private"
OVER_QUOTA = "2026-01-01T10:00:00.000Z [E] The user has exceeded their Drive storage quota"


@pytest.fixture
def wait(monkeypatch):
    """Moves the clocks on by so many minutes."""
    waited, real_time, real_monotonic = [], time.time, time.monotonic
    monkeypatch.setattr(time, "time", lambda: real_time() + 60 * sum(waited))
    monkeypatch.setattr(time, "monotonic", lambda: real_monotonic() + 60 * sum(waited))
    return waited.append


class Run:
    """Saves and prunes as a trainer does, with files of plain bytes that are named by their number."""

    def __init__(self, folder):
        (folder / "checkpoints").mkdir(parents=True)
        self.folder, self.writer, self.names = folder / "checkpoints", writer_of(folder), []

    def save(self, count=1, size=10):
        for _ in range(count):
            self.names.append(name := str(len(self.names) + 1))
            self.writer.send(f"checkpoints/{name}", bytes(size))
            self.writer.wait()
            os.utime(self.folder / name, (time.time(),) * 2)
            prune(self.writer, self.names, None)

    def kept(self):
        return sorted(int(path.name) for path in self.folder.iterdir())

    def messages(self):
        with redirected((messages := []).append):
            self.writer.report()
        return " ".join(line for message in messages for line in message.lines)


@pytest.fixture
def run(drive, wait):
    return Run(drive.top / "run")


def test_a_checkpoint_stays_until_a_later_one_has_had_time_to_upload(run, wait):
    run.save(6)
    wait(9)
    run.save()
    assert run.kept() == [1, 5, 6, 7]
    wait(2)
    run.save(3)
    assert run.kept() == [6, 7, 8, 9, 10] and not run.messages()


def test_a_checkpoint_waits_for_its_own_bytes_and_for_those_before_it(run, wait, monkeypatch):
    monkeypatch.setattr("nbkit.storage.drive.BYTES_A_SECOND", 1)
    run.save()
    run.writer.send("snapshot", bytes(10 * 60))
    run.save(size=10 * 60)
    wait(25)
    run.save(3)
    assert run.kept() == [1, 2, 3, 4, 5]
    wait(6)
    run.save()
    assert 1 not in run.kept() and 2 in run.kept()


def test_files_of_an_earlier_kernel_stay_however_old_they_look(run, wait):
    run.names += ["1", "2", "3"]
    for name in run.names:
        (run.folder / name).write_bytes(b"any of these may be the only one that went up")
    wait(60)
    run.save(3)
    assert run.kept() == [1, 2, 3, 4, 5, 6]
    wait(11)
    run.save()
    assert run.kept() == [5, 6, 7]


def test_a_timeout_is_reported_once_and_the_wait_starts_again(run, drive, wait):
    run.save(4)
    drive.log(TIMEOUT)
    wait(11)
    run.save()
    assert 1 in run.kept()
    assert "Drive has reported a timeout" in (news := run.messages()) and "private" not in news
    drive.log(TIMEOUT.replace("10:00", "10:11"))
    run.save()
    wait(11)
    run.save()
    assert run.kept() == [5, 6, 7] and not run.messages()


def test_a_timeout_from_before_the_run_is_not_reported(drive):
    drive.log(TIMEOUT)
    (run := Run(drive.top / "run")).save()
    assert not run.messages()


@pytest.mark.parametrize("known_from", ["the log", "the free space"])
def test_what_is_written_over_the_quota_never_replaces_what_went_up(run, drive, wait, known_from):
    run.save()
    wait(11)
    if known_from == "the free space":
        drive.limit_to(15)
    for minute in range(5):
        run.save()
        if known_from == "the log":
            drive.log(OVER_QUOTA.replace("10:00", f"10:0{minute}"))
        wait(11)
    assert 1 in run.kept()
    assert re.search("that it is full.*empty its Trash", run.messages())


@pytest.mark.slow
def test_the_dashboard_calls_no_checkpoint_safe_for_having_been_read_back(configure, drive, wait):
    def safe_after(steps):
        pages = []
        with redirected(Page(lambda dashboard: pages.append(dashboard.html()))):
            trainer.run(steps)
        assert "run nbkit.flush_drive()" in pages[-1]
        return re.search(r"Safe checkpoint\n(.*)", text_of(pages[-1]))[1]

    trainer = nbkit.Trainer(configure(output=drive.top / "run"))
    assert safe_after(1) == "not known: step 1 may still be uploading"
    wait(11)
    assert safe_after(1) == "probably step 1; step 2 may still be uploading"
    wait(11)
    assert safe_after(0) == "probably step 2"


def test_a_running_trainer_passes_on_drives_timeouts(configure, drive, capsys):
    trainer = nbkit.Trainer(configure(output=drive.top / "run"))
    drive.log(TIMEOUT)
    trainer.run(steps=1)
    assert "WARNING: Drive has reported a timeout" in capsys.readouterr().out
