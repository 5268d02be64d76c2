"""Train the demo in a real kernel, for a short and a long run, and measure what its display costs."""

import argparse
import json
import tempfile
import time
from pathlib import Path
from typing import Any
from unittest.mock import patch

import nbformat
from nbclient import NotebookClient

PROJECT = Path(__file__).parents[1]


def train(steps: int, folder: str) -> None:
    """Runs in the kernel. Times are the thread's CPU time, which other processes on the cores do not add to."""
    from nbkit import Config, Trainer
    from nbkit.notebook import display
    from nbkit.notebook.live import LiveOutput

    figures = {"display": 0.0, "updates": 0}
    take, show = display._Display.__call__, LiveOutput.set

    def timed(*arguments: Any) -> None:
        started = time.thread_time()
        take(*arguments)
        figures["display"] += time.thread_time() - started

    def counted(*arguments: Any, **options: Any) -> None:
        figures["updates"] += 1
        show(*arguments, **options)

    config = Config(model="demo", data="demo", output=Path(folder, "demo"), steps=steps)
    with patch.object(display._Display, "__call__", timed), patch.object(LiveOutput, "set", counted):
        cpu, clock = time.thread_time(), time.monotonic()
        Trainer(config).run()
        figures |= {"run": time.thread_time() - cpu, "clock": time.monotonic() - clock}
    Path(folder, "figures.json").write_text(json.dumps(figures))


def measure(steps: int) -> str:
    with tempfile.TemporaryDirectory() as folder:
        cell = nbformat.v4.new_code_cell(f"from benchmarks.dashboard import train\ntrain({steps}, {folder!r})")
        NotebookClient(nbformat.v4.new_notebook(cells=[cell]), resources={"metadata": {"path": PROJECT}}).execute()
        figures = json.loads(Path(folder, "figures.json").read_text())
    displays = [output for output in cell.outputs if output.output_type == "display_data"]
    return (
        f"{steps} steps: {figures['run']:.1f} s of CPU time ({figures['clock']:.0f} s by the clock), of which "
        f"{figures['display'] * 1000:.0f} ms, or {figures['display'] / figures['run']:.2%}, in the display. "
        f"{figures['updates']} updates of {len(displays)} display, saved in {len(json.dumps(displays)) / 1000:.1f} kB; "
        f"all of the cell's outputs in {len(json.dumps(cell.outputs)) / 1000:.1f} kB."
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=100, help="of the short run; the long one has four times as many")
    steps = parser.parse_args().steps
    for length in (steps, 4 * steps):
        print(measure(length), flush=True)


if __name__ == "__main__":
    main()
