"""The laboratory's models, and sampling many prompts at once with their stock pipelines."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

import torch
from PIL import Image

import nbkit
from benchmarks.quality.world import SIZE
from nbkit import demo
from nbkit.families.base import Family
from nbkit.families.klein.model import Klein
from nbkit.families.opening import open_model
from nbkit.families.text import Prompt
from nbkit.loading.components import load_tokenizer
from nbkit.loading.weights import load_weights

FOLDER = Path(__file__).parent / "weights"
# The tokens of a prompt. klein pads to 512, which would be most of a step of a model this small.
POSITIONS = 14
Klein.text_encoders = (replace(Klein.text_encoders[0], positions=POSITIONS, special_tokens=2),)
# The seed is not that of any gallery, so the judge sees other pictures than a run does.
STEPS, GUIDANCE, SAMPLING_SEED = 8, 2.0, 1000


def family_of(model: str | Path) -> Family:
    return open_model(nbkit.Config(model=model, data="none", output="none"))


class TextReader:
    def __init__(self, family: Family) -> None:
        self._family, (self._encoder,) = family, family.text_encoders
        self._tokenizer = load_tokenizer(family.source, self._encoder.tokenizer)
        self._model = load_weights(family.source, self._encoder.name, family.plan("fp32"))

    @torch.no_grad()
    def embed(self, texts: Sequence[str]) -> torch.Tensor:
        return self._family.embed(self._encoder, self._tokenizer, self._model, [*map(Prompt, texts)])["prompt_embeds"]


class Painter:
    """Samples with the stock pipeline, a batch at a time. The same prompts always get the same noise."""

    def __init__(self, model: str | Path) -> None:
        self._family = family = family_of(model)
        self._reader, plan = TextReader(family), family.plan("fp32")
        self._vae, self._base = (load_weights(family.source, name, plan) for name in ("vae", family.denoiser))

    @torch.no_grad()
    def paint(self, prompts: Sequence[str], denoiser: Any = None) -> list[Image.Image]:
        """With the base model, unless a trainer's denoiser is given."""
        pipeline = self._family.pipeline({self._family.denoiser: denoiser or self._base, "vae": self._vae})
        pipeline.set_progress_bar_config(disable=True)
        is_demo = self._family.source.name == demo.NAME
        return pipeline(
            prompt_embeds=self._reader.embed(prompts),
            negative_prompt_embeds=self._reader.embed([""] * len(prompts)),
            generator=torch.Generator().manual_seed(SAMPLING_SEED),
            num_inference_steps=STEPS,
            guidance_scale=GUIDANCE,
            **({} if is_demo else {"width": SIZE, "height": SIZE}),
        ).images


painter_of = cache(Painter)
