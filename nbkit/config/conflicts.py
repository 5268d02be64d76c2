"""Settings that cannot work together, whatever the model."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from nbkit.config.schema import Config


def conflicts(config: "Config") -> Iterator[tuple[str, str]]:
    """Each message, with the setting that it asks to change."""
    if config.adapter == "none":
        remedy = 'or set adapter to "lora".'
        if config.base_weights in ("fp8", "nf4"):
            yield (
                "base_weights",
                f'A full fine-tune cannot change weights stored in {config.base_weights}. Use "full", {remedy}',
            )
        if config.placeholders:
            yield (
                "placeholders",
                f"New tokens go beside an adapter, and a full fine-tune has none. Drop placeholders, {remedy}",
            )
        if config.lcm:
            yield "lcm", f"LCM distillation needs the unchanged model as its teacher. Turn lcm off, {remedy}"
    if config.lcm:
        for name in ("train_text_encoder", "placeholders", "class_prompt"):
            if getattr(config, name):
                yield name, f"LCM distillation teaches speed and no subject, so it cannot use {name}. Train two runs."
    sources = 1 if isinstance(config.data, str) else len(config.data)
    if not isinstance(config.repeats, int) and len(config.repeats) != sources:
        yield (
            "repeats",
            f"repeats has {len(config.repeats)} numbers, and data has {sources}. Give one for each, or one for all.",
        )
    if config.branch_from and config.start_from:
        yield "start_from", "branch_from and start_from both say where the run starts. Give one."
    if len(set(config.placeholders)) < len(config.placeholders):
        yield "placeholders", "placeholders names a word twice. Give each once."
