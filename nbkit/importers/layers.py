"""Which layers another trainer adapts, as `target_layers` and `target_blocks`."""

import re
from collections.abc import Callable

from nbkit.importers.translation import Translation


def names_a_unet_block(text: str) -> bool:
    """A filter that does cannot be tried on a UNet's `layers`, where one block stands for all."""
    return bool(re.search(r"(up|down|mid)_block|(blocks|attentions|resnets)\W+\d", text))


def put_layers(run: Translation, name: str, is_adapted: Callable[[str], object]) -> None:
    """Uses the shortest form that selects just those layers. `name` is the key to blame if there are none."""
    if "target_layers" in run.overrides:
        return
    layers = run.record.layers
    if not (chosen := [layer for layer in layers if is_adapted(layer)]):
        run.refuse(name, "finds no layer that it selects", "target_layers")
        return
    endings = tuple(dict.fromkeys(layers[layer] for layer in chosen))
    matching = [layer for layer in layers if f".{layer}".endswith(tuple(f".{ending}" for ending in endings))]
    if matching == chosen:
        run.put(target_layers=endings)
        return
    # Whole lists of blocks, or else single blocks.
    for pattern in (r"\.\d+\.", r"(?<=\d)\."):
        blocks = tuple(dict.fromkeys(re.split(pattern, layer)[0] for layer in chosen))
        if [layer for layer in matching if layer.startswith(tuple(f"{block}." for block in blocks))] == chosen:
            run.put(target_layers=endings, target_blocks=blocks)
            return
    run.put(target_layers=tuple(chosen))
