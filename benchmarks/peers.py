"""Time the same SD 1.5 LoRA step in nbkit, in a bare loop and in other trainers, each in a process of its own.

A machine's speed drifts by more than the differences, so nbkit takes turns with each other side, a step at a time.
"""

import argparse
import atexit
import json
import math
import os
import resource
import runpy
import shutil
import signal
import statistics
import subprocess
import sys
import tempfile
import time
import traceback
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from PIL import Image
from safetensors import safe_open
from torch.optim.optimizer import register_optimizer_step_post_hook

ROOT = Path(__file__).resolve().parent.parent
SCRIPTS = {"diffusers": "examples/dreambooth/train_dreambooth_lora.py", "sd-scripts": "train_network.py"}
LIBRARIES = ("torch", "diffusers", "transformers", "peft", "accelerate")
ADAPTER = "pytorch_lora_weights.safetensors"  # diffusers' script takes no other name
WARM_UP = 1


@dataclass
class Job:
    """What every side is asked to do. Each writes into the folder that it is started in."""

    model: str
    photos: str
    steps: int
    resolution: int
    precision: str


def run_script(script: Path, *words: str, **options: object) -> None:
    sys.argv = [str(script), *words, *(f"--{name}={value}" for name, value in options.items())]
    runpy.run_path(str(script), run_name="__main__")


def train_nbkit(job: Job, checkout: Path) -> None:
    import nbkit

    config = nbkit.Config(
        model=job.model, data=job.photos, output="run", prompt="sks", steps=job.steps, resolution=job.resolution,
        precision=job.precision, batch_size=1, rank=16, optimizer="adamw", sample_every=0, crop="center", held_out=0,
        target_layers=("to_q", "to_k", "to_v", "to_out.0"), preservation=0,
    )  # fmt: skip
    trainer = nbkit.Trainer(config)
    for _ in range(job.steps):
        trainer.step()
    shutil.copyfile(trainer.export(), ADAPTER)


def train_bare(job: Job, checkout: Path) -> None:
    script, options = checkout / "benchmarks/bare_loop.py", {"resolution": job.resolution, "precision": job.precision}
    run_script(script, job.model, job.photos, ADAPTER, steps=job.steps, **options)


def run_peer(script: Path, job: Job, *words: str, **options: object) -> None:
    """Add the options that both peers spell alike."""
    run_script(
        script, *words, **options, pretrained_model_name_or_path=job.model, output_dir=".", max_train_steps=job.steps,
        resolution=job.resolution, mixed_precision=job.precision.replace("fp32", "no"), train_batch_size=1,
        learning_rate=1e-4, seed=0,
    )  # fmt: skip


def train_diffusers(job: Job, checkout: Path) -> None:
    sys.path.insert(0, str(checkout / "src"))  # the script refuses any release older than itself
    sys.modules["torchao"] = None  # unused here, and peft adds no adapter beside the old one that Colab has
    script = checkout / SCRIPTS["diffusers"]
    run_peer(script, job, "--center_crop", instance_data_dir=job.photos, instance_prompt="sks", rank=16)


def train_sd_scripts(job: Job, checkout: Path) -> None:
    sys.path.insert(0, str(checkout))
    from library import original_unet
    from networks.lora import LoRANetwork

    # By default it also adapts the feed-forward layers and the projections around each transformer.
    LoRANetwork.UNET_TARGET_REPLACE_MODULE = ["CrossAttention"]
    # Its UNet has SD 1.5's widths as constants. This changes nothing at full size, and lets a narrow model load.
    unet = json.loads(Path(job.model, "unet/config.json").read_text())
    widths = original_unet.BLOCK_OUT_CHANNELS = tuple(unet["block_out_channels"])
    original_unet.TIMESTEP_INPUT_DIM, original_unet.TIME_EMBED_DIM = widths[0], 4 * widths[0]
    original_unet.NORM_GROUPS = original_unet.TRANSFORMER_NORM_NUM_GROUPS = unet["norm_num_groups"]
    # It would download the tokenizer, and it reads the repeats and the prompt from a folder's name.
    shutil.copytree(Path(job.model, "tokenizer"), "tokenizers/openai_clip-vit-large-patch14")
    shutil.copytree(job.photos, f"data/{job.steps}_sks")
    run_peer(
        checkout / SCRIPTS["sd-scripts"], job, "--cache_latents", "--network_train_unet_only", "--sdpa",
        train_data_dir="data", tokenizer_cache_dir="tokenizers", network_module="networks.lora", network_dim=16,
        network_alpha=16, optimizer_type="AdamW", max_data_loader_n_workers=0, output_name=Path(ADAPTER).stem,
    )  # fmt: skip


SIDES = {"nbkit": train_nbkit, "bare loop": train_bare, "diffusers": train_diffusers, "sd-scripts": train_sd_scripts}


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
        python = str(own) if side in SCRIPTS and own.exists() else sys.executable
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


def measure(others: list[tuple[str, Path]], job: Job) -> list[tuple[str, dict[str, Any]]]:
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


def print_table(results: list[tuple[str, dict[str, Any]]]) -> None:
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
        rows.append(
            [side, f"{median:.3f} s", spread, f"{beside:.3f} s", f"{median / beside:.2f}x", *memory, result["trained"]]
        )
    print(*(f"| {' | '.join(row)} |" for row in rows), "", sep="\n")
    for side, result in results:
        user, system = (statistics.median(result[kind][WARM_UP:]) for kind in ("user", "system"))
        print(f"- {side}, commit {result['commit']}: {', '.join(result['versions'])}")
        print(f"  Processor time in a step: {user:.1f} s in the program, and {system:.1f} s in the system")
    if len({result["trained"] for _, result in results}) > 1:
        sys.exit("The sides did not train the same layers, so their figures do not compare.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path, help="an SD 1.5 folder in diffusers' layout")
    parser.add_argument("photos", type=Path)
    parser.add_argument(
        "--peer", type=Path, action="extend", nargs="+", default=[], metavar="PATH",
        help="a checkout of diffusers or sd-scripts, which runs in its own .venv if it has one",
    )  # fmt: skip
    parser.add_argument("--steps", type=int, default=6, help="timed steps, after one that warms up")
    parser.add_argument("--resolution", type=int, default=512)
    arguments = parser.parse_args()
    if arguments.steps < 1:
        parser.error("--steps must be at least 1")
    if not (arguments.model / "unet/config.json").is_file():
        parser.error(f"{arguments.model} is not a model folder in diffusers' layout")
    images = [file for file in arguments.photos.glob("*") if file.suffix.lower() in Image.registered_extensions()]
    if not images:
        parser.error(f"{arguments.photos} holds no images")
    sides = [("bare loop", ROOT)]
    for peer in arguments.peer:
        side = next((side for side, script in SCRIPTS.items() if (peer / script).is_file()), None)
        if side is None:
            parser.error(f"{peer} holds neither {' nor '.join(SCRIPTS.values())}")
        sides.append((side, peer.resolve()))

    gpu = torch.cuda.is_available()
    precision = "fp16" if gpu else "fp32"
    with tempfile.TemporaryDirectory() as photos:
        for image in images:  # without any captions, which only some sides would read
            shutil.copyfile(image, Path(photos, image.name))
        job = Job(str(arguments.model.resolve()), photos, WARM_UP + arguments.steps, arguments.resolution, precision)
        results = measure(sides, job)
    device = torch.cuda.get_device_name() if gpu else f"the CPU (threads: {torch.get_num_threads()})"
    print(f"{job.resolution} px, batch 1, rank 16, AdamW, {precision}, on {device}\n")
    print_table(results)


if __name__ == "__main__":
    main()
