"""Time the same LoRA step of SD 1.5, FLUX.2 klein or Z-Image in nbkit and in other trainers, each in its own process.

A machine's speed drifts by more than the differences, so nbkit takes turns with each other side, a step at a time.
"""

import argparse
import atexit
import json
import math
import os
import resource
import shutil
import signal
import statistics
import subprocess
import sys
import tempfile
import time
import traceback
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from PIL import Image
from safetensors import safe_open
from torch.optim.optimizer import register_optimizer_step_post_hook

from benchmarks.trainers import ADAPTER, DTYPES, SCRIPTS, SD, SIDES, Job

ROOT = Path(__file__).resolve().parent.parent
LIBRARIES = ("torch", "diffusers", "transformers", "peft", "accelerate")
WARM_UP = 1
# How many times as fast as its fastest peer nbkit should train a transformer.
TARGET = 1.1

Results = list[tuple[str, dict[str, Any]]]


def launch() -> None:
    """In the child: train one side, which stops after each optimizer step until it is its turn again."""
    side, checkout, job = sys.argv[1:]
    report: dict[str, Any] = {"seconds": [], "user": [], "system": []}
    started, used = time.perf_counter(), os.times()

    def note(*_: object) -> None:
        nonlocal started, used
        # nbkit's preflight tries an update on copied tensors, which is no step.
        if any(frame.name == "preflight" for frame in traceback.extract_stack()):
            return
        if torch.cuda.is_available():
            torch.cuda.synchronize()
            report["cuda"] = torch.cuda.max_memory_allocated() / 2**30
        report["seconds"].append(time.perf_counter() - started)
        for kind in ("user", "system"):
            report[kind].append(getattr(os.times(), kind) - getattr(used, kind))
        report["training_rss"] = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20  # Linux's unit
        signal.raise_signal(signal.SIGSTOP)
        started, used = time.perf_counter(), os.times()

    register_optimizer_step_post_hook(note)
    SIDES[side](Job(**json.loads(job)), Path(checkout))
    report["versions"] = [f"{name} {sys.modules[name].__version__}" for name in LIBRARIES if name in sys.modules]
    Path("report.json").write_text(json.dumps(report))


class Child:
    """Making one takes its first step."""

    def __init__(self, side: str, checkout: Path, job: Job) -> None:
        self._side, self._checkout, self._folder = side, checkout, tempfile.TemporaryDirectory()
        self._path, own = Path(self._folder.name), checkout / ".venv/bin/python"
        python = str(own) if side in SCRIPTS[job.pipeline] and own.exists() else sys.executable
        command = [python, "-c", "from benchmarks.peers import launch; launch()", side, checkout, json.dumps(vars(job))]
        environment = os.environ | {"HF_HUB_OFFLINE": "1", "PYTHONPATH": str(ROOT)}
        with (self._path / "log").open("w") as log:
            self._process = subprocess.Popen(command, cwd=self._path, env=environment, stdout=log, stderr=log)
        atexit.register(self._process.kill)
        self.take_turn()

    def take_turn(self) -> bool:
        """Whether it made a step. In fp16, one that overflows is part of the next."""
        if self._process.returncode is None:
            os.kill(self._process.pid, signal.SIGCONT)
            _, status, self._usage = os.wait4(self._process.pid, os.WUNTRACED)
            self._process.returncode = None if os.WIFSTOPPED(status) else os.waitstatus_to_exitcode(status)
        if self._process.returncode:
            sys.exit(f"{(self._path / 'log').read_text()[-4000:]}\n{self._side} ended with {self._process.returncode}.")
        return self._process.returncode is None

    def result(self) -> dict[str, Any]:
        while self.take_turn():
            pass
        report = json.loads((self._path / "report.json").read_text())
        with safe_open(self._path / ADAPTER, "pt") as file:
            shapes = [file.get_slice(key).get_shape() for key in file.keys()]  # noqa: SIM118
        matrices = [shape for shape in shapes if len(shape) > 1]  # two a layer; the rest are alphas
        log = ["git", "-C", self._checkout, "log", "-1", "--format=%h of %cs"]
        return report | {
            "seconds": report["seconds"][WARM_UP:],
            "rss": self._usage.ru_maxrss / 2**20,
            "trained": f"{len(matrices) // 2} layers, {sum(map(math.prod, matrices)):,} numbers",
            "commit": subprocess.run(log, capture_output=True, text=True).stdout.strip() or "unknown",
        }


def measure(others: list[tuple[str, Path]], job: Job) -> Results:
    """nbkit's result comes first. Each has, as `beside`, the seconds of the steps that nbkit took between its own."""
    steps, results = job.steps - WARM_UP, []
    own = Child("nbkit", ROOT, replace(job, steps=WARM_UP + steps * len(others)))
    for side, checkout in others:
        print(f"Measuring {side}", file=sys.stderr)
        other = Child(side, checkout, job)
        for _ in range(steps):
            own.take_turn()
            other.take_turn()
        results.append((side, other.result()))
    ours = own.result()
    for number, (_, result) in enumerate(results):
        result["beside"] = ours["seconds"][number * steps : (number + 1) * steps]
    return [("nbkit", ours | {"beside": ours["seconds"]}), *results]


def speed_beside(result: dict[str, Any]) -> float:
    """nbkit's speed as a multiple of this side's."""
    return statistics.median(result["seconds"]) / statistics.median(result["beside"])


def print_table(results: Results) -> None:
    ours = results[0][1]
    peaks = {"rss": "Peak RSS", "training_rss": "Peak RSS up to the last step", "cuda": "Peak CUDA memory"}
    peaks = {key: title for key, title in peaks.items() if key in ours}
    memory_titles = [f"{title} (nbkit's share)" for title in peaks.values()]
    heading = ["", "Median step", "Range", "nbkit's, in turn", "nbkit's speed", *memory_titles, "Trained"]
    rows = [heading, ["---"] * len(heading)]
    for side, result in results:
        seconds = result["seconds"]
        median, beside = statistics.median(seconds), statistics.median(result["beside"])
        spread = f"{min(seconds):.3f} to {max(seconds):.3f} s in {len(seconds)} steps"
        memory = [f"{result[key]:.2f} GiB ({ours[key] / result[key]:.2f}x)" for key in peaks]
        speed = f"{speed_beside(result):.2f}x"
        rows.append([side, f"{median:.3f} s", spread, f"{beside:.3f} s", speed, *memory, result["trained"]])
    print(*(f"| {' | '.join(row)} |" for row in rows), "", sep="\n")
    for side, result in results:
        user, system = (statistics.median(result[kind][WARM_UP:]) for kind in ("user", "system"))
        print(f"- {side}, commit {result['commit']}: {', '.join(result['versions'])}")
        print(f"  Processor time in a step: {user:.1f} s in the program, and {system:.1f} s in the system")
    if len({result["trained"] for _, result in results}) > 1:
        sys.exit("The sides did not train the same layers, so their figures do not compare.")


def print_target(results: Results, pipeline: str) -> None:
    ours, others = results[0][1], dict(results[1:])
    if pipeline == SD:
        target, rivals = "faster than the bare loop and sd-scripts", ["bare loop", "sd-scripts"]
        speeds = {side: speed_beside(others[side]) for side in rivals if side in others}
        is_met = min(speeds.values()) > 1
        found = " and ".join(f"{speed:.3f}x the speed of {side}" for side, speed in speeds.items())
    else:
        target, rivals = f"at least {TARGET} times the fastest peer's speed, in no more memory", SCRIPTS[pipeline]
        # By the paired figures, since the machine may have drifted between one peer's turn and the next's.
        side = min(others, key=lambda side: speed_beside(others[side]))
        peak = "cuda" if "cuda" in ours else "training_rss"
        speed, memory = speed_beside(others[side]), ours[peak] / others[side][peak]
        is_met = speed >= TARGET and memory <= 1
        found = f"{speed:.3f}x the speed of {side}, in {memory:.3f}x its peak memory up to the last step"
    verdict = "met" if is_met else "missed"
    if is_met and (absent := [side for side in rivals if side not in others]):
        verdict = f"undecided without {' and '.join(absent)}"
    print(f"\nTarget: {target}. Result: {found}: {verdict}.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path, help="a model's folder in diffusers' layout")
    parser.add_argument("photos", type=Path)
    parser.add_argument(
        "--peer", type=Path, action="extend", nargs="+", default=[], metavar="PATH",
        help="a checkout of diffusers, sd-scripts or musubi-tuner, which runs in its own .venv if it has one",
    )  # fmt: skip
    parser.add_argument("--steps", type=int, default=6, help="timed steps, after one that warms up")
    parser.add_argument("--resolution", type=int, default=512)
    gpu = torch.cuda.is_available()
    parser.add_argument(
        "--precision", choices=DTYPES, default="fp16" if gpu else "fp32", help="default: fp16 on a GPU, and else fp32"
    )
    parser.add_argument("--compile", action="store_true", help="turn on nbkit's setting of that name")
    arguments = parser.parse_args()
    if arguments.steps < 1:
        parser.error("--steps must be at least 1")
    if arguments.resolution < 64 or arguments.resolution % 64:
        parser.error("--resolution must be a multiple of 64, or the sides would round it differently")
    index = arguments.model / "model_index.json"
    pipeline = json.loads(index.read_text()).get("_class_name") if index.is_file() else None
    if pipeline not in SCRIPTS:
        parser.error(f"{arguments.model} is not a folder of SD 1.5, FLUX.2 klein or Z-Image in diffusers' layout")
    images = [file for file in arguments.photos.glob("*") if file.suffix.lower() in Image.registered_extensions()]
    if not images:
        parser.error(f"{arguments.photos} holds no images")
    scripts, sides = SCRIPTS[pipeline], [("bare loop", ROOT)] if pipeline == SD else []
    for peer in arguments.peer:
        side = next((side for side, script in scripts.items() if (peer / script).is_file()), None)
        if side is None:
            parser.error(f"{peer} holds neither {' nor '.join(scripts.values())}")
        sides.append((side, peer.resolve()))
    if not sides:
        parser.error(f"give --peer, with a checkout of {' or '.join(scripts)}")

    with tempfile.TemporaryDirectory() as photos:
        for image in images:  # without any captions, which only some sides would read
            shutil.copyfile(image, Path(photos, image.name))
        job = Job(
            str(arguments.model.resolve()), pipeline, photos, WARM_UP + arguments.steps, arguments.resolution,
            arguments.precision, arguments.compile,
        )  # fmt: skip
        results = measure(sides, job)
    device = torch.cuda.get_device_name() if gpu else f"the CPU (threads: {torch.get_num_threads()})"
    compiled = ", with nbkit's compile" if job.compile else ""
    print(f"{job.resolution} px, batch 1, rank 16, AdamW, {job.precision}, on {device}{compiled}\n")
    print_table(results)
    print_target(results, pipeline)


if __name__ == "__main__":
    main()
