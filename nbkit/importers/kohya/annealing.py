"""torch's CosineAnnealingLR, which kohya's lr_scheduler_type can name.

It falls for T_max steps and then rises for as many, however long the run is. So it is nbkit's cosine only if T_max is
the run's length. Otherwise piecewise_constant follows it.
"""

import math

from nbkit.importers.keys import Keys
from nbkit.importers.translation import Translation

# With 20 stairs to a fall, the rate is within 4% of the peak from the curve. 1,000 fit the length of lr_rules.
_STAIRS_A_FALL, _MOST_STAIRS = 20, 1000


def put_annealing(run: Translation, name: str, options: Keys, processes: int) -> None:
    """`name` is the key that chose it, and `options` are the class's arguments."""
    # accelerate advances a schedule once for each process.
    fall, steps = options.get("t_max", float, 0) / max(processes, 1), run.count("steps")
    lowest, peak = options.get("eta_min", float, 0), run.settings.get("learning_rate")
    floor = lowest / peak if peak else 0
    if fall <= 0 or not 0 <= floor <= 1:
        run.refuse(name, "needs a T_max above 0, and an eta_min from 0 to the rate", "lr_schedule")
    elif not steps:
        run.refuse(name, "needs the steps, or images to count them from, to follow T_max", "lr_schedule")
    elif fall == steps and not floor:
        run.put(lr_schedule="cosine")
    elif steps / (width := max(1, int(fall / _STAIRS_A_FALL))) > _MOST_STAIRS:
        run.refuse(name, "cannot follow so many cycles", "lr_schedule")
    else:
        starts = range(0, steps, width)
        middles = (start + (width - 1) / 2 for start in starts)
        rates = [f"{floor + (1 - floor) * math.cos(math.pi * step / fall / 2) ** 2:.4f}" for step in middles]
        rules = [f"{rate}:{end}" for rate, end in zip(rates, starts[1:], strict=False)]
        run.put(lr_schedule="piecewise_constant", lr_rules=",".join([*rules, rates[-1]]))
        run.notes.append(
            f"{name} becomes lr_rules, which follow its curve in stairs to the run's end. "
            'For one fall over the whole run, pass lr_schedule="cosine".'
        )
