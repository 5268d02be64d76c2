"""A loss that can be compared from step to step: the same images, noise and timesteps every time."""

import math
from collections import Counter
from collections.abc import Sequence
from typing import TYPE_CHECKING

import torch

from nbkit.config import Config
from nbkit.data.dataset import Example
from nbkit.data.sampler import Draw, Sampler
from nbkit.errors import Error
from nbkit.progress import tracked
from nbkit.seeds import derive_seed, digest
from nbkit.training.objectives import Objective

if TYPE_CHECKING:
    from nbkit.training.live_model import LiveModel

# From this many images, a tenth is held out.
ENOUGH, MOST_HELD_OUT = 20, 8
TRAINING_IMAGES = 4
# Forward passes in all, which is a third of what one guided sample takes.
PASSES = 16


def hold_out(examples: Sequence[Example], config: Config) -> tuple[list[Example], list[Example]]:
    """Those to train on, and those to validate on. No seed changes which, and a new image seldom does."""
    pictures = Counter(example.picture_digest for example in examples)
    groups = Counter((example.source, example.repeats) for example in examples)
    # A duplicate would be trained on after all, and a small group may be a concept of its own.
    candidates = [example for example in examples if pictures[example.picture_digest] == 1]
    if (count := config.held_out) is None:
        candidates = [example for example in candidates if groups[example.source, example.repeats] >= ENOUGH // 2]
        count = min(MOST_HELD_OUT, len(pictures) // 10, len(candidates)) if len(pictures) >= ENOUGH else 0
    if config.lcm or not count:
        return list(examples), []
    if count > (most := min(len(candidates), len(examples) - 1)):
        raise Error(
            f"held_out is {count}, and these images allow {most} at most: one must be left to train on, and an image "
            "that is there twice cannot be held out. Lower held_out."
        )
    held = sorted(candidates, key=lambda example: example.picture_digest)[:count]
    held_digests = {example.picture_digest for example in held}
    return [example for example in examples if example.picture_digest not in held_digests], held


class Validation:
    def __init__(self, sampler: Sampler | None, is_held_out: bool, config: Config, objective: Objective) -> None:
        """Without a sampler there is no loss: distillation's target moves with its student."""
        seed = config.seed
        chosen = sorted(sampler.variants if sampler else (), key=lambda each: digest(seed, each.example.picture_digest))
        chosen = chosen if is_held_out else chosen[:TRAINING_IMAGES]
        self.held_out = len(chosen) * is_held_out
        levels = max(2, PASSES // max(1, len(chosen)))
        self.draws = [
            Draw(
                seed=derive_seed(seed, "validation", variants.example.picture_digest, level),
                weight=1.0,
                example=variants.example,
                crop=variants.crops[0],
                caption=variants.captions[0],
                # Evenly over all of the passes, so that no two share a timestep.
                quantile=(level + (number + 0.5) / len(chosen)) / levels,
            )
            for number, variants in enumerate(chosen)
            for level in range(levels)
        ]
        # A resumed run may change these, and its loss then measures something else.
        settings = [getattr(config, name) for name in ("noise_offset", *objective.settings)]
        self.name = digest([(draw.seed, draw.caption, repr(draw.crop)) for draw in self.draws], settings)[:8]

    @torch.no_grad()
    def loss(self, model: "LiveModel") -> float | None:
        if not self.draws:
            return None
        losses = [
            model.losses([draw], text_learns=False) for draw in tracked("Measuring the validation loss", self.draws)
        ]
        loss = torch.cat(losses).mean().item()
        return loss if math.isfinite(loss) else None
