"""TRANSITIONAL: goes once pipeline.py no longer imports it."""

from typing import Any

from nbkit.loading.components import published_reader
from nbkit.numerics import fp32_blocks


def run_in_fp32(name: str, model: Any, source: Any, plan: Any) -> None:
    fp32_blocks.run_in_fp32(name, model, plan, published_reader(source, name.partition(".")[0], plan))
