"""Time a LoRA step at a model's defaults, then resume and export, and report the peak memory."""

import argparse
import resource
import statistics
import tempfile
import time

import torch

import nbkit


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("data")
    parser.add_argument("--steps", type=int, default=6, help="timed steps, after one that warms up")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as output:
        config = nbkit.Config(model=arguments.model, data=arguments.data, output=output, prompt="sks", crop="center")
        trainer = nbkit.Trainer(config)
        trainer.step()
        seconds = []
        for _ in range(arguments.steps):
            started = time.perf_counter()
            trainer.step()
            seconds.append(time.perf_counter() - started)
        checkpoint = trainer.save().stat().st_size
        trainer = nbkit.Trainer(config)
        trainer.step()
        export = trainer.export().stat().st_size

    print(f"Seconds a step: median {statistics.median(seconds):.2f}, from {min(seconds):.2f} to {max(seconds):.2f}")
    print(f"Checkpoint: {checkpoint / 1e6:.1f} MB. Export: {export / 1e6:.1f} MB.")
    print(f"Peak resident memory: {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20:.1f} GiB")  # Linux's unit
    if torch.cuda.is_available():
        print(f"Peak memory on {torch.cuda.get_device_name()}: {torch.cuda.max_memory_allocated() / 2**30:.1f} GiB")


if __name__ == "__main__":
    main()
