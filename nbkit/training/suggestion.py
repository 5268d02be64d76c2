"""Which step of a run is likely to be its best, and why."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass
from statistics import fmean

from nbkit.storage.samples import Sample

# A step is as good as the best once it has this share of the best's gain over the first step.
NEARLY = 0.95
# What a step must keep of the held-out gain, to be preferred for its likeness.
STILL_GENERAL = 0.9

# By their names in a `Sample`.
SIGNALS = {
    "likeness": "Likeness to your images",
    "obedience": "How much the prompt matters",
    "drift": "Drift without the trigger",
    "nearness": "Nearness to one image",
}

Curve = dict[int, float]


@dataclass(frozen=True)
class Suggestion:
    step: int
    reason: str
    # False if nothing tells the steps apart, and `step` is only the latest.
    is_measured: bool = True
    # The adapter's strength to start from.
    strength: float = 1.0


def validation_losses(samples: Iterable[Sample]) -> Curve:
    """By step. Only those of the same images compare, so this is the longest curve that reaches the newest step."""
    measured = sorted((sample for sample in samples if sample.validation_loss is not None), key=lambda each: each.step)
    curves: dict[object, Curve] = {}
    for sample in measured:
        curves.setdefault(sample.validation_set, {})[sample.step] = sample.validation_loss or 0.0
    return max(reversed(curves.values()), key=lambda curve: (max(curve), len(curve)), default={})


def curve_of(samples: Iterable[Sample], signal: str) -> Curve:
    by_step: dict[int, list[float]] = {}
    for sample in samples:
        if (value := getattr(sample, signal)) is not None:
            by_step.setdefault(sample.step, []).append(value)
    return {step: fmean(values) for step, values in sorted(by_step.items())}


def suggest(samples: Collection[Sample], among: Collection[int] | None = None) -> Suggestion | None:
    """`among` are the steps whose weights were kept, if not all were."""
    steps = sorted({sample.step for sample in samples if sample.step and (among is None or sample.step in among)})
    if not steps:
        return None
    losses, likeness, last = validation_losses(samples), curve_of(samples, "likeness"), steps[-1]
    held_out = max(samples, key=lambda sample: sample.step).held_out
    if len(steps) == 1:
        return Suggestion(last, "It is the only step so far with a gallery and weights.", is_measured=False)
    fits, resembles = _gains({step: -loss for step, loss in losses.items()}, steps), _gains(likeness, steps)

    if held_out and fits:
        best = max(fits, key=fits.__getitem__)
        images = "1 held-out image" if held_out == 1 else f"{held_out} held-out images"
        general = {step: resembles[step] for step in resembles if fits.get(step, 0) >= STILL_GENERAL}
        if general and (step := max(general, key=general.__getitem__)) != best:
            return Suggestion(
                step,
                f"Of the steps with nearly the lowest loss on {images}, its samples look most like your images "
                f"(likeness {likeness[step]:.2f}).",
            )
        if best == max(fits):
            return Suggestion(best, f"The loss on {images} is lowest here, and may fall further with more steps.")
        if fits[max(fits)] >= STILL_GENERAL:
            return Suggestion(best, f"The loss on {images} is lowest here, and has levelled off since.")
        return Suggestion(
            best,
            f"The loss on {images} is lowest here ({losses[best]:.4f}), and has risen to {losses[max(fits)]:.4f} by "
            f"step {max(fits)}: later steps memorise the training images.",
        )
    if gains := resembles or fits:
        step = next(step for step, gain in gains.items() if gain >= NEARLY)
        measure = "likeness to your images" if resembles else "fit to the training images"
        why = (
            f"The {measure} is still growing here"
            if step == last
            else f"It has {gains[step]:.0%} of the best {measure} that the run reached, with less risk of memorising"
        )
        caveat = "No image is held out, so" if not held_out else "The loss on held-out images never fell, and"
        return Suggestion(step, f"{why}. {caveat} overfitting cannot be seen: judge by the pictures too.")
    if measured := [step for step in reversed(steps) if step in losses]:
        return Suggestion(
            min(measured, key=losses.__getitem__),
            "The validation loss never fell, and of the steps that can be exported it is lowest here. "
            "Judge by the pictures too.",
        )
    return Suggestion(last, "It is the latest step. This run has no measure that tells steps apart.", is_measured=False)


def _gains(curve: Curve, steps: list[int]) -> Curve:
    """Each step's rise over the curve's start, as a share of the highest. Empty if none rose."""
    rises = {step: curve[step] - curve[min(curve)] for step in steps if step in curve}
    highest = max(rises.values(), default=0)
    return {step: rise / highest for step, rise in rises.items()} if highest > 0 else {}
