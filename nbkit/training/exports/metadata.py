"""What an export says of itself, in the keys of kohya's sd-scripts and of Stability's model spec."""

import json
from collections.abc import Mapping

from nbkit.models import original_names
from nbkit.storage.run_settings import public_name, shareable
from nbkit.training.exports.result import Result

_FLUX = "https://github.com/black-forest-labs/flux"
_STABILITY = "https://github.com/Stability-AI/generative-models"


def model_metadata(result: Result, title: str) -> dict[str, str]:
    family, resolution = result.family(), result.settings["resolution"]
    is_flux, architecture = family.layout.kohya_name == "flux1", family.layout.spec_name
    if family.layout is original_names.SD2 and _predicts_velocity(result):
        architecture = "stable-diffusion-v2-768-v"
    spec = {
        "sai_model_spec": "1.0.1",
        "architecture": architecture + "/lora" * (not result.is_whole_model),
        "implementation": _FLUX if is_flux else _STABILITY,
        "title": title,
        "resolution": f"{resolution}x{resolution}",
        "prediction_type": None if is_flux else "v" if _predicts_velocity(result) else "epsilon",
        "encoder_layer": result.config.clip_skip,
        "trigger_phrase": result.trigger,
    }
    own = {"export": "kohya", "lineage": result.lineage, "settings": shareable(result.settings)}
    return _as_text("modelspec.", spec) | {"format": "pt", "nbkit": json.dumps(own)}


def lora_metadata(result: Result, title: str) -> dict[str, str]:
    layout, settings, trigger = result.family().layout, result.settings, result.trigger
    kohya = {
        "base_model_version": layout.kohya_name + "_v" * (_predicts_velocity(result) and "xl" not in layout.kohya_name),
        "v2": layout is original_names.SD2,
        "sd_model_name": public_name(settings["model"]),
        "output_name": title,
        "network_module": "networks.lora_flux" if layout.kohya_name == "flux1" else "networks.lora",
        "network_dim": settings["rank"],
        "network_alpha": settings["alpha"],
        "resolution": (settings["resolution"],) * 2,
        "clip_skip": result.config.clip_skip,
        "steps": result.step,
        "max_train_steps": settings["steps"],
        "optimizer": settings["optimizer"],
        "learning_rate": settings["learning_rate"],
        "lr_scheduler": settings["lr_schedule"],
        "seed": settings["seed"],
        # Where A1111 and Forge look for words to offer. The captions themselves stay private.
        "tag_frequency": json.dumps({"trigger": {trigger: 1}}) if trigger else None,
    }
    return model_metadata(result, title) | _as_text("ss_", kohya)


def _predicts_velocity(result: Result) -> bool:
    return result.family().source.config("scheduler").get("prediction_type") == "v_prediction"


def _as_text(prefix: str, entries: Mapping[str, object]) -> dict[str, str]:
    return {prefix + name: str(value) for name, value in entries.items() if value is not None}
