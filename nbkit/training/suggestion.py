"""Which step of a run is likely to be its best, and why; and whether the run has gone too far, or not far enough."""

import math
from collections.abc import Collection, Iterable
from dataclasses import dataclass, replace
from itertools import pairwise
from statistics import fmean

import numpy as np

from nbkit.storage.samples import Measures

# A step is as good as the best once it has this share of the best's gain over the first step.
NEARLY = 0.95
# What a step must keep of the held-out gain, to be preferred for its likeness.
STILL_GENERAL = 0.9
# What a step loses for each unit of lost obedience and of drift, where all that the run has learned is worth 1. Chosen
# with benchmarks/quality. Higher prices stop before a subject that is hard to learn has come.
FOR_DISOBEDIENCE, FOR_DRIFT = 0.5, 1.0
# With less than this share of the loss's gain, the subject has seldom come, however little has been spoilt.
LEARNED = 0.75
# From this nearness samples count as copies, and exact ones lose a fifth.
COPY, FOR_COPYING = 0.9, 2.0
# Lost obedience and drift together, from which a lower strength does better, and from which that is not enough.
SOME_HARM, MUCH_HARM, LOWER_STRENGTH = 0.2, 0.6, 0.85
# It also does better once learning has levelled off: when two thirds of the steps gave this share of the gain.
LEVELLED = 0.75
# A smaller difference in worth, or in likeness, may be chance.
CLEARLY = 0.05
# A run that still gains this much for each factor of e in its length has not levelled off.
STILL_RISING = 0.4

# By their names in `Measures`.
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


def validation_losses(measured: Iterable[Measures]) -> Curve:
    """By step. Only those of the same images compare, so this is the longest curve that reaches the newest step."""
    with_loss = sorted((each for each in measured if each.validation_loss is not None), key=lambda each: each.step)
    curves: dict[object, Curve] = {}
    for each in with_loss:
        curves.setdefault(each.validation_set, {})[each.step] = each.validation_loss or 0.0
    return max(reversed(curves.values()), key=lambda curve: (max(curve), len(curve)), default={})


def curve_of(measured: Iterable[Measures], signal: str) -> Curve:
    by_step: dict[int, list[float]] = {}
    for each in measured:
        if (value := getattr(each, signal)) is not None:
            by_step.setdefault(each.step, []).append(value)
    return {step: fmean(values) for step, values in sorted(by_step.items())}


def _of_pictures(measured: Collection[Measures], signal: str, steps: list[int]) -> Curve:
    """Empty unless all of these steps have pictures, since it would favour some."""
    curve = curve_of(measured, signal)
    return curve if curve.keys() >= {*steps} else {}


def suggest(measured: Collection[Measures], among: Collection[int] | None = None) -> Suggestion | None:
    """`among` are the steps whose weights were kept, if not all were."""
    if not (steps := _candidates(measured, among)):
        return None
    if len(worths := _worths(measured, steps)) > 1:
        step = _best(worths, _gains(_progress(measured), steps))
        suggestion = Suggestion(
            step, f"It best balances your images against other prompts: {_signals(measured, step)}."
        )
    else:
        suggestion = _by_fit(measured, steps)
    return replace(suggestion, strength=strength_for(measured, suggestion.step))


def why_no_suggestion(measured: Collection[Measures], among: Collection[int], has_measures: bool = True) -> str:
    if len(steps := _candidates(measured, among)) > 1 or not has_measures:
        return "No step can be suggested, because this run has no measure that tells steps apart."
    return (
        f"No step can be suggested, because {'only one' if steps else 'no'} step was measured and has "
        "weights. With a lower sample_every, a run has more."
    )


def strength_for(measured: Collection[Measures], step: int) -> float:
    """Only a run with the signals is known to have an adapter, and a trigger."""
    progress = _progress(measured)
    if step not in progress.keys() & curve_of(measured, "drift").keys():
        return 1.0
    has_levelled = np.interp(2 / 3 * step, [*progress], [*progress.values()]) >= LEVELLED * progress[step] > 0
    return LOWER_STRENGTH if has_levelled or _harm(measured, step) > SOME_HARM else 1.0


def verdict(measured: Collection[Measures], is_finished: bool, among: Collection[int] | None = None) -> str | None:
    """In plain words, with what to do. None if nothing is amiss, or nothing can tell."""
    if not (steps := _candidates(measured, among)):
        return None
    last, worths, progress = steps[-1], _worths(measured, steps), _progress(measured)
    fits, likeness = _gains(progress, steps), curve_of(measured, "likeness")
    # Without the signals, only held-out images can show that a run has gone too far.
    scores = worths or (fits if max(measured, key=lambda each: each.step).held_out else {})
    best, overrides = _best(scores, fits) if scores else last, _harm(measured, last) > MUCH_HARM
    is_worse = last in scores and scores[best] - scores[last] > 2 * CLEARLY
    if is_worse or (overrides and _harm(measured, best) <= MUCH_HARM):
        stop = "" if is_finished else "You can stop it. "
        return (
            f"This run is past its best, which was near step {best}. {stop}Export the step that the gallery suggests."
        )
    if overrides:
        return (
            f"By step {last} the adapter overrides the prompt: {_signals(measured, last)}. Use it at a strength of "
            f"{LOWER_STRENGTH} or less. For a better one, name the background in the captions, or train fewer steps."
        )
    if not is_finished:
        return None
    is_unlike = {0, last} <= likeness.keys() and likeness[last] - likeness[0] < CLEARLY
    if is_unlike or ({0, last} <= progress.keys() and not fits):
        return (
            "This run has learned too little: it is hardly nearer to your images than the base model was. "
            "Check that the captions have the trigger, then raise steps or learning_rate, and run it again."
        )
    if len(worths) > 1 and worths[last] - worths[steps[-2]] > max(CLEARLY, STILL_RISING * math.log(last / steps[-2])):
        return "This run has learned too little, and was still improving at its end. Raise steps, and run it again."
    return None


def _candidates(measured: Collection[Measures], among: Collection[int] | None) -> list[int]:
    return sorted({each.step for each in measured if each.step and (among is None or each.step in among)})


def _progress(measured: Collection[Measures]) -> Curve:
    """The fall in the loss's logarithm, where late gains show too. It is level across a change of images."""
    by_step = {each.step: (each.validation_set, loss) for each in measured if (loss := each.validation_loss)}
    progress = {min(by_step): 0.0} if by_step else {}
    for (before, (old_set, old)), (step, (new_set, new)) in pairwise(sorted(by_step.items())):
        progress[step] = progress[before] + (math.log(old / new) if old_set == new_set else 0)
    return progress


def _worths(measured: Collection[Measures], steps: list[int]) -> Curve:
    """What each step has learned, less what it has spoilt. Empty unless all of them have the signals."""
    fits = _gains(_progress(measured), steps)
    obedience, drift = curve_of(measured, "obedience"), curve_of(measured, "drift")
    if not all(step in curve for step in steps for curve in (fits, obedience, drift)):
        return {}
    likeness, nearness = (_of_pictures(measured, name, steps) for name in ("likeness", "nearness"))
    learned = [*filter(None, [fits, _gains(likeness, steps)])]
    return {
        step: fmean(gains[step] for gains in learned)
        - FOR_DISOBEDIENCE * max(0, 1 - obedience[step])
        - FOR_DRIFT * drift[step]
        - FOR_COPYING * max(0, nearness.get(step, 0) - COPY)
        for step in steps
    }


def _best(scores: Curve, fits: Curve) -> int:
    return max((step for step in scores if fits[step] >= LEARNED), key=scores.__getitem__)


def _harm(measured: Collection[Measures], step: int) -> float:
    return max(0, 1 - curve_of(measured, "obedience").get(step, 1)) + curve_of(measured, "drift").get(step, 0)


def _signals(measured: Collection[Measures], step: int) -> str:
    obedience, drift = curve_of(measured, "obedience").get(step, 1), curve_of(measured, "drift").get(step, 0)
    return (
        f"a new setting keeps {min(1, max(0, obedience)):.0%} of its effect, "
        f"and prompts without the trigger have drifted by {drift:.0%}"
    )


def _by_fit(measured: Collection[Measures], steps: list[int]) -> Suggestion:
    """For a run without the signals, such as one with no trigger."""
    losses, likeness, last = validation_losses(measured), _of_pictures(measured, "likeness", steps), steps[-1]
    held_out = max(measured, key=lambda each: each.step).held_out
    if len(steps) == 1:
        return Suggestion(last, "It is the only step so far that was measured and has weights.", is_measured=False)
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
    if with_loss := [step for step in reversed(steps) if step in losses]:
        return Suggestion(
            min(with_loss, key=losses.__getitem__),
            "The validation loss never fell, and of the steps that can be exported it is lowest here. "
            "Judge by the pictures too.",
        )
    return Suggestion(last, "It is the latest step. This run has no measure that tells steps apart.", is_measured=False)


def _gains(curve: Curve, steps: list[int]) -> Curve:
    """Each step's rise over the curve's start, as a share of the highest. Empty if none rose."""
    rises = {step: curve[step] - curve[min(curve)] for step in steps if step in curve}
    highest = max(rises.values(), default=0)
    return {step: rise / highest for step, rise in rises.items()} if highest > 0 else {}
