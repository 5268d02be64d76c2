"""Kill real training processes at random instants, on a faulty Drive or Hub, and compare where each run ends.

Each process is forked from this one, which spares it the imports, and runs the command line. It exits with 1 unless
every run ends on the bits of its uninterrupted twin.
"""

import argparse
import gc
import hashlib
import itertools
import multiprocessing
import os
import re
import shutil
import signal
import sys
import tempfile
import time
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from random import Random

os.environ.update(OMP_NUM_THREADS="1", CUDA_VISIBLE_DEVICES="")

from benchmarks.faulty_hub import FaultyHub  # isort: skip

import diffusers
from safetensors.torch import load_file

import nbkit
from benchmarks.faulty_drive import UPLOAD_SECONDS, FaultyDrive
from nbkit.__main__ import INTERRUPTED, run_as_program
from nbkit.storage import drive as uploads
from nbkit.storage import uploader, writer

COMMON = "--model demo --data demo --steps 30 --batch-size 1 --resolution 32 --checkpoint-every 2 --sample-every 6"
RECIPES = [
    "--rank 2 --lr-schedule cosine --accumulation 2 --flip",
    "--rank 2 --adapter dora --ema --optimizer prodigy --train-text-encoder --adapter-dropout 0.1",
    "--rank 2 --precision fp16 --class-prompt circle --class-images 3",
    "--adapter none --optimizer adamw8bit",
]
MOST_RESTARTS = 200
NO_INTERRUPTION = (600, [])
PHRASES = {
    "resumes from a checkpoint": "carries on from step|is finished at step",
    "checkpoints skipped": r"^Skipped (step-|the checkpoint)",
    "fresh starts after a torn first checkpoint": "very first checkpoint",
    "outages that training went on through": "IS NOT TAKING FILES",
}


@dataclass(frozen=True)
class Ending:
    code: int
    log: str
    seconds: float


def train(
    flags: list[str],
    folder: Path,
    drive: FaultyDrive | FaultyHub | None,
    seed: int,
    interruption: tuple[float, list[int]],
) -> Ending:
    """One process. `interruption` is a number of seconds, and the signals that the process is sent after them."""
    delay, signals = interruption

    def child() -> None:
        with (folder / "log").open("w") as log:
            for stream in (sys.stdout, sys.stderr):
                os.dup2(log.fileno(), stream.fileno())
        os.environ.update(XDG_CACHE_HOME=str(folder / "local disk"), HF_XET_CACHE=str(folder / "local disk/xet"))
        # Minutes become seconds here, as the upload's do.
        uploads.UPLOAD_SECONDS, writer.RETRY_SECONDS = 2 * UPLOAD_SECONDS, 0.3
        if drive:
            drive.misbehave_in_this_process(seed)
        try:
            run_as_program(["train", *flags])
        finally:
            uploader.wait_at_exit()  # A fork runs no exit handlers.

    sys.stdout.flush()
    started, process = time.time(), multiprocessing.get_context("fork").Process(target=child)
    process.start()
    process.join(delay)
    for number in signals if process.exitcode is None else ():
        os.kill(process.pid, number)
        time.sleep(0.01)
    process.join(120)
    if process.exitcode is None:
        process.kill()
        sys.exit(f"A process hung:\n{(folder / 'log').read_text()}")
    return Ending(process.exitcode, (folder / "log").read_text(), time.time() - started)


def bits(output: Path) -> str:
    """Of the last checkpoint's weights, optimizer and history, and of the export."""
    contents = {path: path.read_bytes() for path in (output / "checkpoints").glob("step-000030-*")}
    whole = (path for path, content in contents.items() if hashlib.sha256(content[:-32]).digest() == content[-32:])
    checkpoint = max(whole, key=lambda path: path.stem.rpartition("-")[2])
    (export,) = (output / "exports").glob("run-step-000030*")
    checksum = hashlib.sha256()
    for file in (checkpoint, *(sorted(export.glob("unet/*.safetensors")) or [export])):
        for name, tensor in sorted(load_file(file).items()):
            checksum.update(b"" if name == "sha256" else name.encode() + tensor.numpy().tobytes())
    return checksum.hexdigest()


def uninterrupted(flags: list[str]) -> tuple[str, float]:
    with tempfile.TemporaryDirectory() as name:
        ending = train([*flags, "--output", f"{name}/run"], Path(name), None, 0, NO_INTERRUPTION)
        if ending.code:
            sys.exit(ending.log)
        return bits(Path(name, "run")), ending.seconds


def interrupted(store: type, flags: list[str], seconds: float, kills: int, random: Random, counts: Counter[str]) -> str:
    """Press Run all until the run is finished and whole in its store. It is killed until `counts` has `kills`."""
    with tempfile.TemporaryDirectory() as name:
        drive, remedy = store(folder := Path(name), random, counts), []
        output = drive.mount / "run"
        for _ in range(MOST_RESTARTS):
            stops = {"Stops": [signal.SIGINT], "double Stops": [signal.SIGINT] * 2, "SIGTERMs": [signal.SIGTERM]}
            kind = random.choice([*stops, *["kills"] * 9])
            interruption = (random.uniform(0.05, 0.45 * seconds), stops.get(kind, [signal.SIGKILL]))
            started, arguments = time.time(), [*flags, "--output", str(output), *remedy]
            if counts["kills"] >= kills:
                interruption = NO_INTERRUPTION
            ending = train(arguments, folder, drive, random.getrandbits(32), interruption)
            counts.update(re.findall(r"^FAULT (.*)", ending.log, re.MULTILINE))
            counts.update({what: len(re.findall(text, ending.log, re.MULTILINE)) for what, text in PHRASES.items()})
            remedy = []
            if "Traceback" in ending.log:
                sys.exit(ending.log)
            if ending.code in (-signal.SIGKILL, -signal.SIGTERM, INTERRUPTED):
                counts[kind] += 1
            elif "No checkpoint in" in ending.log:
                counts["refusals to restart unasked, answered with back_to_step=0"] += 1
                remedy = ["--back-to-step", "0"]
            elif "Cannot write" in ending.log:
                counts["refusals to start on a Drive that takes no files"] += 1
            elif re.search("^nbkit: (Hugging Face|The connection|A transfer)", ending.log, re.MULTILINE):
                counts["refusals to start while the Hub fails"] += 1
            elif ending.code:
                sys.exit(ending.log)
            elif kept := drive.kept_run():
                return bits(kept)
            # Otherwise only the kernel has died, and the runtime goes on uploading.
            if ending.code and random.random() < 0.8:
                drive.disconnect(started)
                shutil.rmtree(folder / "local disk", ignore_errors=True)
        sys.exit(f"The run does not come to an end:\n{ending.log}")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--hub", action="store_true", help="Keep the runs in a bucket, and not on Drive.")
    arguments = parser.parse_args()
    assert nbkit.Trainer and diffusers.StableDiffusionPipeline  # imported once, before the forks
    gc.freeze()
    random, counts, twins, different = Random(arguments.seed), Counter(), {}, 0
    for runs, recipe in enumerate(itertools.cycle(RECIPES), start=1):
        flags = [*COMMON.split(), "--sample-steps", "2", "--sample-prompts", "sks", *recipe.split()]
        expected, seconds = twins[recipe] = twins.get(recipe) or uninterrupted(flags)
        is_same = (
            interrupted(FaultyHub if arguments.hub else FaultyDrive, flags, seconds, arguments.kills, random, counts)
            == expected
        )
        different += not is_same
        print(f"Run {runs}, {counts['kills']} kills so far: {'the same bits' if is_same else 'DIFFERENT'} ({recipe})")
        if counts["kills"] >= arguments.kills:
            break
    print(*(f"{count:5} {what}" for what, count in counts.most_common()), sep="\n")
    print(f"{runs - different} of {runs} runs ended on the uninterrupted run's bits.")
    return int(different > 0)


if __name__ == "__main__":
    sys.exit(main())
