"""Time a step on the CPU beside that of another checkout of nbkit. They take turns, so both meet the same noise."""

import argparse
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

WORKER = """
import contextlib, sys, time, nbkit
model, data, output, resolution = sys.argv[1:]
settings = {"prompt": "sks", "resolution": int(resolution), "steps": 10**4, "allow_cpu": True, "sample_steps": 1}
with contextlib.redirect_stdout(sys.stderr):
    trainer = nbkit.Trainer(nbkit.Config(model=model, data=data, output=output, **settings))
for _ in sys.stdin:
    started = time.perf_counter()
    trainer.step()
    print(time.perf_counter() - started, flush=True)
"""


def step(worker: subprocess.Popen[str]) -> float:
    assert worker.stdin and worker.stdout
    print(file=worker.stdin, flush=True)
    return float(worker.stdout.readline())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("other", type=Path, help="the other checkout")
    parser.add_argument("model", help='an absolute path, or "demo"')
    parser.add_argument("photos", help='an absolute path, or "demo"')
    parser.add_argument("--resolution", default="256")
    parser.add_argument("--steps", type=int, default=20)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        workers = []
        for number, checkout in enumerate((Path(__file__).parents[1], arguments.other)):
            given = [arguments.model, arguments.photos, f"{folder}/{number}", arguments.resolution]
            command = [sys.executable, "-c", WORKER, *given]
            workers.append(
                subprocess.Popen(command, cwd=checkout, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
            )
            step(workers[-1])
        pairs = [[*map(step, workers)] for _ in range(arguments.steps)]
        for worker in workers:
            worker.communicate()
    ratios = statistics.quantiles((own / other for own, other in pairs), n=4)
    print(
        f"A step takes {statistics.median(own for own, _ in pairs):.3f} s, which is {ratios[1]:.3f} times the other's "
        f"(quartiles {ratios[0]:.3f} and {ratios[2]:.3f})."
    )


if __name__ == "__main__":
    main()
