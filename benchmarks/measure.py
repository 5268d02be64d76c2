"""Measure a run on this machine, from loading to export: its speed, its peak memory, and the forecast's error."""

import argparse
import statistics
import tempfile
import threading
import time
import tomllib
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch.utils import flop_counter

import nbkit
from nbkit.check import peak_of_tensors
from nbkit.memory.estimate import Estimator
from nbkit.memory.forecast import forecast_of
from nbkit.memory.planner import Planner
from nbkit.runtime import GIB, NAMED
from nbkit.storage.budget import DEFAULT_SECONDS
from tests.support.autocast import cuda_autocast_rules

aten, ON_GPU = torch.ops.aten, torch.cuda.is_available()


class AnonymousMemory(threading.Thread):
    """What the system cannot give back: the resident size, less mapped files. Linux only."""

    def __init__(self) -> None:
        super().__init__(daemon=True)
        self.peak = 0
        self.start()

    def run(self) -> None:
        while True:
            kilobytes = Path("/proc/self/status").read_text().partition("RssAnon:")[2].split()[0]
            self.peak = max(self.peak, int(kilobytes) * 1024)
            time.sleep(0.02)


def operations_of(action: Callable[[], object]) -> int:
    # PyTorch counts a GPU's attention kernels, and not the CPU's.
    forward = aten._scaled_dot_product_flash_attention_for_cpu
    attention = {
        forward: lambda query, key, value, *_, **__: flop_counter.sdpa_flop_count(query, key, value),
        getattr(aten, f"{forward.__name__}_backward"): lambda *shapes, **_: flop_counter.sdpa_backward_flop_count(
            *shapes[:4]
        ),
    }
    with flop_counter.FlopCounterMode(display=False, custom_mapping=attention) as counter:
        action()
    return counter.get_total_flops()


def timed(action: Callable[[], object]) -> float:
    started = time.perf_counter()
    action()
    return time.perf_counter() - started


def setting(text: str) -> tuple[str, Any]:
    name, _, value = text.partition("=")
    try:
        return name, tomllib.loads(f"value = {value}")["value"]
    except tomllib.TOMLDecodeError:
        return name, value


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("data")
    parser.add_argument("settings", nargs="*", type=setting, metavar="NAME=VALUE")
    parser.add_argument(
        "--steps", type=int, default=5, help="timed steps, after the first; 0 measures only host memory"
    )
    parser.add_argument("--like", choices=NAMED, help="on a CPU, take this GPU's plan and autocast rules")
    arguments = parser.parse_intermixed_args()
    host, started = AnonymousMemory(), time.perf_counter()
    with tempfile.TemporaryDirectory() as output, cuda_autocast_rules() if arguments.like else nullcontext():
        usual = {"prompt": "sks", "crop": "center", "sample_steps": 2, "allow_cpu": True}
        config = nbkit.Config(
            model=arguments.model, data=arguments.data, output=output, **usual | dict(arguments.settings)
        )
        trainer = nbkit.Trainer(config)
        planner, memory = trainer._planner, trainer._model.memory
        own_planner = planner
        if arguments.like:
            own = planner.estimator
            planner = Planner(
                Estimator(config, own.hparams, own.family, replace(own.plan, machine=NAMED[arguments.like]))
            )
            memory = planner.choose()
            assert memory.base_weights == trainer._model.memory.base_weights, f"Give base_weights={memory.base_weights}"
            trainer._model.replan(memory)
        forecast = forecast_of(planner, memory, 1, trainer._validator.sample_model.family)
        print(f"Loaded, encoded and through the preflight in {time.perf_counter() - started:.0f} s")
        print(f"The first step: {timed(trainer.step):.1f} s")
        if arguments.steps:
            seconds = [timed(trainer.step) for _ in range(arguments.steps)]
            print(f"A step: {statistics.median(seconds):.2f} s, from {min(seconds):.2f} to {max(seconds):.2f}")
            operations = []
            peaks = {"train": (peak_of_tensors(lambda: operations.append(operations_of(trainer.step))), forecast.train)}
            peaks["sample"] = peak_of_tensors(lambda: trainer.draw(config.prompt)), forecast.sample
            print(f"Counted: {operations[0] / 1e12:.1f} TFLOP a step\n{forecast}")
            for phase, (peak, expected) in peaks.items():
                error = expected / peak - 1
                print(f"Tensors, {phase}: {peak / GIB:.2f} GiB. Forecast: {expected / GIB:.2f} ({error:+.1%})")
        saving = timed(trainer.save)
        print(f"A checkpoint, written and read back: {saving:.2f} s, or {saving / DEFAULT_SECONDS:.2%} of its interval")
        trainer.export()
    expected_host = forecast_of(own_planner, memory, 1, trainer._validator.sample_model.family).host
    print(f"Peak anonymous host memory: {host.peak / GIB:.2f} GiB. Forecast: {expected_host / GIB:.2f}")
    if ON_GPU:
        print(f"Reserved on {torch.cuda.get_device_name()}: {torch.cuda.memory_reserved() / GIB:.2f} GiB")


if __name__ == "__main__":
    main()
