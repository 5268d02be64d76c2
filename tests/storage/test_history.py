"""Lineages: stored runs' names stay valid, and a long run opens at a cost that is linear in its steps."""

import hashlib
import math
from types import SimpleNamespace

from nbkit.seeds import digest
from nbkit.storage import history as module
from nbkit.storage.history import History, StepRecord
from nbkit.storage.run import Run


def history_of(steps):
    return History("org/modèl", (StepRecord(n, 1 / n if n % 7 else math.nan, 1e-4) for n in range(1, steps + 1)))


def stored_lineage(history, step):
    """As every step was named before long runs had a hash chain."""
    return digest(history.model, step, [(record.loss, record.learning_rate) for record in history[:step]])[:8]


def with_galleries(folder, lineages):
    for kind, suffix in (("samples", "-0.png"), ("snapshots", ".safetensors")):
        (folder / kind).mkdir(parents=True)
        for step, lineage in lineages.items():
            (folder / kind / f"step-{step:06}-{lineage}{suffix}").touch()
    return Run(folder)


def test_a_stored_run_keeps_its_galleries_and_snapshots_at_any_step(tmp_path):
    history, steps = history_of(5000), [0, 1, 8, 4096, 4097, 5000]
    run = with_galleries(tmp_path, {step: stored_lineage(history, step) for step in steps})
    assert list(run.sample_files(history)) == [step for step, _ in run.snapshot_files(history)] == steps
    assert history.lineage(4096) == stored_lineage(history, 4096)


def test_a_lineage_follows_steps_that_are_taken_back_and_tells_branches_apart():
    before = (history := history_of(5000)).lineage(5000)
    history.pop()
    assert not history.passed_through(5000, before)
    history.append(StepRecord(5000, 0.5, 1e-4))
    assert before != history.lineage(5000) == History(history.model, history).lineage(5000)
    history[:] = history_of(5000)
    assert history.passed_through(5000, before)
    assert not History(history.model, [StepRecord(1, 0.5, 1e-4), *history[1:]]).passed_through(5000, before)


def test_the_bytes_hashed_to_open_a_run_grow_as_its_steps_do(tmp_path, monkeypatch):
    def sha256(content):
        hashed[-1] += len(content)
        return hashlib.sha256(content)

    hashed = []
    for steps in (5000, 15000):
        history, galleries = history_of(steps), range(4200, steps, 50)
        run = with_galleries(tmp_path / str(steps), {step: history.lineage(step) for step in galleries})
        with monkeypatch.context() as patch:
            patch.setattr(module, "hashlib", SimpleNamespace(sha256=sha256))
            hashed.append(0)
            assert list(run.sample_files(History(history.model, history))) == list(galleries)
    assert 0 < hashed[1] < 3.2 * hashed[0]
