"""Measure how time, memory and the run folder grow with the number of images, on the demo model."""

import argparse
import io
import multiprocessing
import os
import resource
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from pathlib import Path
from random import Random

from PIL import Image

import nbkit


def write_images(folder: Path, count: int) -> None:
    folder.mkdir()
    for number in range(count):
        noise = Image.frombytes("RGB", (8, 8), Random(number).randbytes(192))
        noise.resize((96, 64)).save(folder / f"{number}.jpg")
        # Two captions that were the same would be encoded once.
        (folder / f"{number}.txt").write_text(f"a red circle, number {number}")


def peak_megabytes() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e6  # Linux's unit


@contextmanager
def measured(what: str) -> Iterator[None]:
    before, started, used = peak_megabytes(), time.perf_counter(), time.process_time()
    with redirect_stdout(io.StringIO()):
        yield
    seconds = f"{time.perf_counter() - started:.1f} s ({time.process_time() - used:.1f} s of CPU)"
    print(f"  {what}: {seconds}, peak memory from {before:.0f} to {peak_megabytes():.0f} MB", flush=True)


def measure(folder: Path, steps: int, spill: bool) -> None:
    os.environ["XDG_CACHE_HOME"] = str(folder / "local")
    config = nbkit.Config(model="demo", data=folder / "images", output=folder / "run", steps=steps, sample_every=0)
    # Each name is imported on first use, which is not to be timed.
    read_data = nbkit.read_data
    with measured("Reading"):
        read_data(config)
    trainer = nbkit.Trainer
    if spill:
        from nbkit.storage import cache

        cache.SMALL_BYTES = cache.FILE_BYTES = 8 * 2**20
    with measured(f"Encoding and {steps} steps"):
        trainer(config).run()
    for name in ("run", "local"):
        sizes = [path.stat().st_size for path in (folder / name).rglob("*") if path.is_file()]
        print(f"  In the {name} folder: {len(sizes)} files, {sum(sizes) / 1e6:.0f} MB", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("counts", type=int, nargs="*", default=[1_000, 3_000, 10_000])
    parser.add_argument("--steps", type=int, default=5)
    parser.add_argument("--spill", action="store_true", help="move the cache to the local disk, as a real model's is")
    arguments = parser.parse_args()
    for count in arguments.counts:
        print(f"{count:,} images", flush=True)
        with tempfile.TemporaryDirectory() as folder:
            write_images(Path(folder, "images"), count)
            # A process's peak never falls, so each size needs its own.
            given = (Path(folder), arguments.steps, arguments.spill)
            process = multiprocessing.get_context("spawn").Process(target=measure, args=given)
            process.start()
            process.join()
            if process.exitcode:
                raise SystemExit(process.exitcode)


if __name__ == "__main__":
    main()
