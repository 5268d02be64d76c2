"""The stand-in for the Hub, with a share of its requests refused or dropped. Import it before huggingface_hub."""

import os
import signal
import sys
import time
from collections import Counter
from pathlib import Path
from random import Random
from types import SimpleNamespace

from tests.support.hub import TOKEN, XET_SETTINGS, Fault, Hub

BUCKET, SHARE_OF_EACH_FAULT = "someone/runs", 0.03
HUB = Hub()
os.environ.update(XET_SETTINGS, HF_ENDPOINT=HUB.url, HF_TOKEN=TOKEN, HF_HUB_OFFLINE="0")


class _Chance:
    """The stand-in's list of faults, drawn anew for each request."""

    def __init__(self, random: Random, counts: Counter[str]) -> None:
        self._random, self._counts = random, counts

    def __iter__(self) -> object:
        faults = {"429s": Fault("", 1, 429), "500s": Fault("", 1, 500), "dropped answers": Fault("", cut_after=0)}
        if (number := int(self._random.random() / SHARE_OF_EACH_FAULT)) < len(faults):
            self._counts[name := [*faults][number]] += 1
            yield faults[name]


class FaultyHub:
    def __init__(self, folder: Path, random: Random, counts: Counter[str]) -> None:
        HUB.reset()
        HUB.faults, self._folder = _Chance(Random(random.random()), counts), folder
        self.mount = folder / "local disk/nbkit/hub/runs" / BUCKET

    def misbehave_in_this_process(self, _: int) -> None:
        """Minutes become moments, and the process connects as a notebook does."""
        from huggingface_hub.utils import _http

        import nbkit
        from nbkit import network
        from nbkit.__main__ import INTERRUPTED
        from nbkit.storage import uploader

        network.WAITS, _http.time = (0,) * 6, SimpleNamespace(sleep=lambda _: time.sleep(0.01))
        uploader.SECONDS_BETWEEN_UPLOADS = uploader.FIRST_RETRY_SECONDS = uploader.LAST_RETRY_SECONDS = 0.05
        uploader.SECONDS_BETWEEN_LISTS = 0.5
        signal.signal(signal.SIGINT, lambda *_: os._exit(INTERRUPTED))
        try:
            nbkit.connect_hub(BUCKET)
        except nbkit.Error as error:
            sys.exit(f"nbkit: {error}")

    def disconnect(self, _: float) -> None:
        """What has not arrived is lost with the local disk."""

    def kept_run(self) -> Path | None:
        """The run as the bucket has it, if that is finished and exported."""
        bucket = HUB.buckets[BUCKET]
        for name in bucket.names("checkpoints|exports"):
            (path := self._folder / "bucket" / name).parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(bucket[name])
        return self._folder / "bucket/run" if bucket.names("exports") else None
