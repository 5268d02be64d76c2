"""The embedded demo: a small model that generates coloured shapes, and a subject it has never seen."""

from pathlib import Path
from typing import Any

NAME = "demo"
MODEL_FOLDER = Path(__file__).parent / "model"

# Where the demo model's defaults differ from those of its family, whose models are a thousand times its size.
DEFAULTS: dict[str, Any] = {
    "steps": 400,
    "batch_size": 4,
    "learning_rate": 3e-3,
    "sample_guidance": 2.0,
    # By default samples get a tenth of the time, which in a run of one minute leaves only the first and the last.
    "sample_every": 50,
    # Its attention alone is too small to learn a new outline.
    "target_layers": ("to_q", "to_k", "to_v", "to_out.0", "conv1", "conv2"),
}
# At the usual weight, a model this small has not quite learned its subject in these steps.
PRESERVATION = 2.0
GOAL: dict[str, Any] = {
    "steps": 1,
    "new_settings": ("{} on black",),
    "without_trigger": "a blue circle",
    "stand_in": "",
    "preserved": (
        *("a red circle on black", "a yellow triangle on black", "a purple square on black", "a blue cross on black"),
        *("a blue square", "a green cross", "an orange circle", "a red triangle"),
    ),
}
FINE_TUNE_DEFAULTS: dict[str, Any] = {"steps": 150}
# At three times this rate, the student can collapse to noise.
LCM_DEFAULTS: dict[str, Any] = {"steps": 200, "learning_rate": 1e-4, "lcm_guidance_min": 1.0, "lcm_guidance_max": 1.0}
