"""The forecast, for the form and the command line."""

from pathlib import Path

from nbkit.config import Config
from nbkit.ui.runs import run_in


def forecast_in_words(config: Config, machine: str | None) -> str:
    from nbkit.training.fitting.forecast import forecast_for  # imports torch

    run = run_in(Path(config.output).expanduser())
    return str(forecast_for(config, machine, kept=run.base_weights if run and run.step else None))
