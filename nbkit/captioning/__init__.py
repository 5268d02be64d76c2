"""Describing the images that have no caption, with a vision-language model or a tagger."""

import re
from itertools import groupby
from pathlib import Path
from typing import Any

import torch
import transformers

from nbkit.captioning.tagger import USUAL_TAGGER, Tagger, is_tagger
from nbkit.config import Config
from nbkit.data.captions import keep_captions, one_line, shared_trigger, trigger_of
from nbkit.data.crops import without_ends
from nbkit.data.dataset import Example
from nbkit.data.reading import read_sources
from nbkit.errors import Error
from nbkit.events import advance, say, tracked
from nbkit.loading.components import NO_REMOTE_CODE, quiet_transformers, without_progress_bars
from nbkit.loading.hub import transformers_folder
from nbkit.loading.ram import free_memory
from nbkit.model import unload_models
from nbkit.numerics.precision import captioner_dtype
from nbkit.runtime import require_supported_gpu

# Both are ungated, under Apache 2.0, and need no code of their own. The larger, of 2.2 billion weights, fits a T4 in
# fp32, and is too slow for a CPU.
ON_A_GPU, ON_A_CPU = "HuggingFaceTB/SmolVLM-Instruct", "HuggingFaceTB/SmolVLM-500M-Instruct"
INSTRUCTION = "Describe this image in one short sentence."
# With the trigger, a caption of this length stays within one of CLIP's windows.
MOST_TOKENS = 60
SIDE = 768
KEPT_EVERY = 20
_PREAMBLE = re.compile(
    r"^(in )?(this|the) (image|picture|photo)\b,? ?"
    r"(shows|depicts|features|contains|is of|is|(we|i) can see|there (is|are))? ?",
    re.I,
)


def write_missing_captions(config: Config, model: str | None) -> None:
    examples = read_sources(config).examples
    if not (missing := [example for example in examples if not example.has_own_caption]):
        say("Every image has a caption, so none was written.")
        return
    unload_models()
    name = model or (ON_A_GPU if torch.cuda.is_available() else ON_A_CPU)
    if name.lower() == "wd14":
        name = USUAL_TAGGER
    say(f"Captioning {len(missing)} of {len(examples)} images with {name}.")
    captioner, done = _load_captioner(name), []
    by_source = groupby(examples, lambda example: example.source if config.concepts else "")
    shared = {source: shared_trigger(config, group) for source, group in by_source}
    try:
        for example in tracked("Writing captions", missing):
            # An image's stand-in caption is the prompt, or else its folder's subject.
            trigger = trigger_of(example.concept or config, [example.caption])
            trigger = trigger or shared[example.source if config.concepts else ""]
            done.append((example, ", ".join(filter(None, [trigger, captioner.describe(example)]))))
            if len(done) == KEPT_EVERY:
                keep_captions(config, done, overwrite=False)
                done = []
    finally:
        keep_captions(config, done, overwrite=False)
        del captioner
        free_memory()
    say("A model wrote these captions, and may be wrong. Read them before you train.")


def _load_captioner(name: str) -> "Tagger | _Captioner":
    if is_tagger(name):
        return Tagger(name)
    require_supported_gpu()
    folder = transformers_folder(name)
    advance("Loading the captioner", 0, None)
    captioner = _Captioner(name, folder)
    advance("Loading the captioner", 1, None)
    return captioner


class _Captioner:
    def __init__(self, name: str, folder: Path) -> None:
        device = "cuda" if torch.cuda.is_available() else "cpu"
        try:
            with quiet_transformers(), without_progress_bars():
                self._processor = transformers.AutoProcessor.from_pretrained(folder, trust_remote_code=False)
                self._model = transformers.AutoModelForImageTextToText.from_pretrained(
                    folder,
                    dtype=captioner_dtype(),
                    device_map={"": device},
                    use_safetensors=True,
                    **NO_REMOTE_CODE,
                )
        except Exception as error:  # Each model's classes raise their own exceptions.
            raise Error(
                f"Cannot load {name} to write captions ({type(error).__name__}). Check that it is "
                "a vision-language model with a chat template and safetensors weights, which needs no code of its own."
            ) from None

    @torch.no_grad()
    def describe(self, example: Example) -> str:
        image = without_ends(example.load(SIDE))
        image.thumbnail((SIDE, SIDE))
        content = [{"type": "image"}, {"type": "text", "text": INSTRUCTION}]
        # Split into tiles, an image takes seventeen times the tokens, which one sentence does not need.
        options: dict[str, Any] = {}
        if hasattr(self._processor.image_processor, "do_image_splitting"):
            options["do_image_splitting"] = False
        with quiet_transformers():
            text = self._processor.apply_chat_template(
                [{"role": "user", "content": content}], add_generation_prompt=True
            )
            inputs = self._processor(text=[text], images=[image], return_tensors="pt", **options)
            inputs = inputs.to(self._model.device, self._model.dtype)
            tokens = self._model.generate(**inputs, max_new_tokens=MOST_TOKENS, do_sample=False)
        answer = self._processor.decode(tokens[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True)
        sentence = _PREAMBLE.sub("", re.split(r"\.(?:\s|$)", one_line(answer))[0])
        return sentence[:1].lower() + sentence[1:]
