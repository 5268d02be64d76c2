"""The recipes that are compared, as nbkit's settings. No peer's code is run."""

from typing import Any

from benchmarks.quality.tasks import Task
from nbkit.config.hyperparameters import GOALS, PRESERVATION, length_factor

Settings = dict[str, Any]

# In place of a family's default steps. Without output preservation, a run gets more for the same arithmetic.
STEPS, BATCH_SIZE, COST_OF_PRESERVATION = 250, 4, 1.3
_ATTENTION = ("to_q", "to_k", "to_v", "to_out.0")
_UNET_BLOCKS = (*_ATTENTION, "ff.net.0.proj", "ff.net.2")
_JOINT_ATTENTION = (*_ATTENTION, "add_q_proj", "add_k_proj", "add_v_proj", "to_add_out")
_SINGLE_BLOCKS = ("to_qkv_mlp_proj", "to_out")
_FLOW_BLOCKS = (*_JOINT_ATTENTION, "linear_in", "linear_out", *_SINGLE_BLOCKS)
_PLAIN: Settings = {"preservation": 0, "ema": False, "lr_schedule": "constant"}

# Each recipe's best on the tuning subjects, for the UNet and the flow model. `rates` prints the search.
RATES = {
    "nbkit": (1.25e-3, 2.5e-3),
    "plain": (1e-3, 5e-4),
    "diffusers": (5e-4, 2e-3),
    "sd-scripts": (4e-3, 1e-3),
    "ai-toolkit": (2.5e-4, 5e-4),
}
PEERS = ("diffusers", "sd-scripts", "ai-toolkit")


def recipe(name: str, model: str, task: Task) -> Settings:
    """The plain one is what nbkit's defaults were before they were measured, but for its length."""
    is_unet, goal = model == "unet", task.goal
    blocks = (*_UNET_BLOCKS, "proj_in", "proj_out") if is_unet else _FLOW_BLOCKS
    uniform = {} if is_unet else {"timestep_weighting": "uniform", "timestep_shift": 1}
    settings: Settings = {
        "nbkit": {},
        "plain": _PLAIN | {"target_layers": (_ATTENTION if goal == "subject" else _UNET_BLOCKS) if is_unet else blocks},
        # train_dreambooth_lora.py, and its twin for klein.
        "diffusers": _PLAIN
        | uniform
        | {"rank": 4, "weight_decay": 0.01 if is_unet else 1e-4}
        | {"target_layers": _ATTENTION if is_unet else (*_ATTENTION, *_SINGLE_BLOCKS)},
        # train_network.py, which also adapts CLIP, and flux_train_network.py.
        "sd-scripts": _PLAIN
        | uniform
        | {"rank": 4, "alpha": 1, "train_text_encoder": is_unet}
        | {"target_layers": (*blocks, "fc1", "fc2") if is_unet else blocks},
        # config/examples/train_lora_flux_24gb.yaml.
        "ai-toolkit": _PLAIN
        | {"ema": True, "ema_decay": 0.99, "caption_dropout": 0.05, "target_layers": blocks}
        | ({} if is_unet else {"timestep_shift": 1}),
    }[name]
    steps = STEPS * GOALS[goal].steps * length_factor(len(task.pictures), len(task.lessons))
    steps *= 1 if name == "nbkit" else COST_OF_PRESERVATION
    return settings | {"learning_rate": RATES[name][not is_unet], "steps": round(steps), "batch_size": BATCH_SIZE}


def variations(plain: Settings, model: str) -> dict[str, Settings]:
    """Changes to the plain recipe. The keys that are no settings are those of `trials.Trial`."""
    rate, steps, layers = plain["learning_rate"], plain["steps"], plain["target_layers"]
    other_layers = {_ATTENTION: _UNET_BLOCKS, _UNET_BLOCKS: _ATTENTION, _FLOW_BLOCKS: _JOINT_ATTENTION}[layers]
    # It slows learning, so its best rate is higher. It has fewer steps, for the same arithmetic.
    preserving = {"learning_rate": RATES["nbkit"][model == "flow"], "steps": round(steps / COST_OF_PRESERVATION)}
    return {
        "none": {},
        "output preservation": preserving | {"preservation": PRESERVATION},
        "masks": {"exact_masks": True, "unmasked_weight": 0.1},
        "captions name the background": {"names_backgrounds": True},
        "an average of the weights": {"ema": True},
        "a decaying rate": {"lr_schedule": "linear", "learning_rate": 2 * rate},
        "stratified timesteps": {"is_stratified": True},
        "rank 4": {"rank": 4},
        "feed-forward layers, or none": {"target_layers": other_layers},
        "caption dropout": {"caption_dropout": 0.1},
    }
