"""Where a cache goes depends on its whole size, whatever the order of its entries."""

import pytest
import torch

from nbkit.storage.cache import Cache


@pytest.fixture(autouse=True)
def limits(monkeypatch):
    monkeypatch.setattr("nbkit.storage.cache.SMALL_BYTES", 100)
    monkeypatch.setattr("nbkit.storage.cache.FILE_BYTES", 50)


def filled(run, sizes):
    entries = {f"key{number}": {"part": torch.full([size], number).byte()} for number, size in enumerate(sizes)}
    cache = Cache(run / "cache", "encoder", entries, read_only=False)
    cache.add((key, entry) for key, entry in entries.items() if key not in cache.entries)
    for each in (cache, Cache(run / "cache", "encoder", entries, read_only=False)):
        assert all(each.entries[key]["part"].equal(entry["part"]) for key, entry in entries.items())
    return sum(entry["part"].nbytes for entry in cache.entries.values() if isinstance(entry, dict))


@pytest.mark.parametrize(("sizes", "in_memory"), [([1, *[30] * 9], 0), ([60, *[1] * 9], 69)])
def test_the_first_entry_does_not_decide(tmp_path, sizes, in_memory):
    assert filled(tmp_path, sizes) == in_memory
    assert (tmp_path / "cache").exists() == bool(in_memory)


def test_what_is_there_already_counts(tmp_path):
    assert filled(tmp_path, [99]) == filled(tmp_path, [99, 2, 2]) == 99
