"""Images a second of two single-threaded processes, started as a notebook starts them, against one.

Give a model whose step takes seconds. Both runs have the defaults that a new run gets there. The time is that between
the statuses of two steps, whole rounds of output preservation apart.
"""

import argparse
import os
import tempfile
import time
from unittest.mock import patch

os.environ.update(OMP_NUM_THREADS="1")

import nbkit
from nbkit import events
from nbkit.config.toml import parse_toml
from nbkit.data.sampler import PRESERVATION_INTERVAL
from nbkit.training.status import Status


def images_a_second(settings: dict[str, object], processes: int, rounds: int) -> float:
    reached: dict[int, float] = {}

    def listen(event: object) -> None:
        if isinstance(event, Status):
            reached.setdefault(len(event.branch.history), time.monotonic())

    last = 1 + rounds * PRESERVATION_INTERVAL
    with (
        tempfile.TemporaryDirectory() as folder,
        patch("nbkit.training.setup.gpus_for", lambda *_: processes),
        events.redirected(listen),
    ):
        trainer = nbkit.Trainer(nbkit.Config(**{"data": "demo", "sample_every": 0} | settings, output=folder))
        trainer.run(steps=last)
    seconds = (reached[last] - reached[1]) / (last - 1)
    print(f"{processes} at once: {trainer._data.sampler.samples_per_step} images in {seconds:.2f} s a step")
    return trainer._data.sampler.samples_per_step / seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--set", nargs="+", default=[], metavar="NAME=VALUE", help="Settings, in TOML.")
    parser.add_argument("--rounds", type=int, default=2)
    arguments = parser.parse_args()
    settings = {"model": arguments.model} | parse_toml("\n".join(arguments.set), "--set")
    two, one = (images_a_second(settings, count, arguments.rounds) for count in (2, 1))
    print(f"Two processes train {two / one:.2f} times the images a second of one. The target is 1.8.")


if __name__ == "__main__":
    main()
