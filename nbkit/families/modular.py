"""A family with one of diffusers' modular pipelines, which keep the guidance in a component and have no callback."""

import logging
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from typing import Any

import diffusers
import torch
from PIL import Image

from nbkit.families.base import Family
from nbkit.loading.components import load_scheduler
from nbkit.workarounds import wrap_method

# Each guider would say that diffusers' API for it may change.
logging.getLogger("diffusers.guiders.guider_utils").setLevel(logging.ERROR)


class Modular(Family, ABC):
    is_modular = True

    @abstractmethod
    def modular_pipeline(self, components: Mapping[str, Any]) -> Any:
        """An empty one, of the stock steps that these components can run."""

    def pipeline(
        self, components: Mapping[str, Any], scheduler_name: str | None = None, sampler: str | None = None
    ) -> Any:
        pipeline = self.modular_pipeline(components)
        pipeline.register_components(**components, scheduler=load_scheduler(self.source))
        # `save_pretrained` writes these entries, which would name the module of a class of nbkit's as the library.
        entries = {name: (self.source.index[name][0], *pipeline.config[name][1:]) for name in components}
        pipeline.register_to_config(**entries)
        return pipeline

    def generate(self, pipeline: Any, on_step: Callable[[int, torch.Tensor], None], **arguments: Any) -> Image.Image:
        def report(step: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            output = step(*args, **kwargs)
            on_step(scheduler.step_index - 1, output[0])
            return output

        wrap_method(scheduler := load_scheduler(self.source), "step", report)
        pipeline.register_components(scheduler=scheduler)
        guider = diffusers.ClassifierFreeGuidance(arguments.pop("guidance_scale"))
        if hasattr(pipeline, "guider"):
            pipeline.register_components(guider=guider)
        else:
            arguments.pop("negative_prompt_embeds", None)
        return pipeline(**arguments, output="images")[0]

    def folder_code(self, arguments: str) -> str:
        return (
            f"pipeline = diffusers.ModularPipeline.from_pretrained({arguments})\n"
            f"pipeline.load_components(pretrained_model_name_or_path={arguments})"
        )

    def sample_code(self, arguments: dict[str, Any], ending: str = "[0]") -> str:
        guider = f"diffusers.ClassifierFreeGuidance({arguments.pop('guidance_scale')})"
        call = super().sample_code(arguments | {"output": '"images"'}, ending)
        return f"pipeline.update_components(guider={guider})\n{call}" if self.takes_negative_prompt else call
