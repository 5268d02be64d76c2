"""Text encoders as a family declares them, and how texts become their input.

A caption longer than CLIP's 75 tokens is read in several windows, as ComfyUI and A1111 read a long prompt, and a short
one in a single window. A sample's prompt is cut to one window, because the stock pipeline cuts it.
"""

import math
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cache
from typing import Any, NamedTuple

import torch
from PIL import Image

from nbkit.errors import some_of
from nbkit.events import warning
from nbkit.loading.layouts import ComponentConfig, FileKey, rewritten
from nbkit.loading.published import canonical_name
from nbkit.seeds import digest
from nbkit.storage.checksummed import Tensors

# The numbers that a transformer layer keeps for its backward pass, per token and unit of width.
_ACTIVATIONS = 24
# The prompts of one batch of a streamed encoder. With T5, each holds about 32 MB between blocks.
MOST_PROMPTS = 64


@dataclass(frozen=True)
class Picture:
    """A reference, as an encoder sees it."""

    key: str
    size: tuple[int, int]
    load: Callable[[], Image.Image] = field(compare=False)


class Prompt(NamedTuple):
    text: str
    windows: int = 1
    # How many of the encoder's last layers are skipped, beyond those that the family always skips.
    skipped: int = 0
    pictures: tuple[Picture, ...] = ()

    @property
    def key(self) -> str:
        """In the cache."""
        return digest(self.text, self.windows, self.skipped, *(picture.key for picture in self.pictures))


class EncodedText(NamedTuple):
    prompts: Sequence[Prompt]
    # What each frozen encoder gave for them, as one batch. The model runs the others.
    cached: dict[str, Tensors]


@dataclass(frozen=True)
class TextEncoder:
    # The names of the encoder and its tokenizer in model_index.json.
    name: str
    tokenizer: str
    # The length that a text is padded or cut to, and how many of those tokens mark its start and end.
    positions: int
    special_tokens: int = 1
    # The layers that an adapter trains. Without any, the encoder always stays frozen.
    target_layers: tuple[str, ...] = ()
    # More of its layers, which the setting `target_layers` may name.
    feed_forward: tuple[str, ...] = ()
    # The lists of its blocks, if it is large enough for quantized files to stay quantized.
    block_lists: tuple[str, ...] = ()
    # Whether its output has no padding, and is as long as the text. Such an encoder's window is one token.
    is_ragged: bool = False
    # How many of its layers' outputs make up its own, beyond the last.
    kept_layers: int = 0
    # The encoder whose outputs it takes beside its tokens. The denoiser then sees only this one's.
    reads: str | None = None
    # Whether it takes an edit's references beside the caption, as a prompt's `pictures`.
    sees_references: bool = False

    @property
    def token_limit(self) -> int:
        return self.positions - self.special_tokens

    @property
    def most_prompts(self) -> int:
        """Those of one batch, if it is streamed."""
        return MOST_PROMPTS // (1 + self.kept_layers)

    def padded_length(self, model_config: Any) -> int:
        return self.positions

    def length(self, tokenizer: Any, text: str) -> int:
        """The tokens that the encoder is given for a text, in each window."""
        return self.positions

    def token_ids(self, tokenizer: Any, model: Any, prompts: Sequence[Prompt]) -> Any:
        texts, length = [prompt.text for prompt in prompts], self.padded_length(model.config)
        rows = tokenizer(texts, padding="max_length", max_length=length, truncation=True).input_ids
        return torch.tensor(rows, device=model.device)

    def activations(self, model_config: Any, windows: int) -> int:
        """About how many numbers one prompt keeps for the backward pass."""
        return self.positions * windows * model_config.hidden_size * model_config.num_hidden_layers * _ACTIVATIONS

    def layer_in_files(self, layer: str) -> str:
        return layer

    def file_key(self, name: str, config: ComponentConfig) -> FileKey:
        """In a file that holds this encoder alone. T5 has its embeddings under two names."""
        return FileKey(name.replace("encoder.embed_tokens", "shared"))


@dataclass(frozen=True)
class Clip(TextEncoder):
    positions: int = 77
    special_tokens: int = 2
    target_layers: tuple[str, ...] = ("k_proj", "out_proj", "q_proj", "v_proj")
    feed_forward: tuple[str, ...] = ("fc1", "fc2")

    def padded_length(self, model_config: Any) -> int:
        """Some variants, such as Long-CLIP, have more than 77 positions."""
        return model_config.max_position_embeddings

    def token_ids(self, tokenizer: Any, model: Any, prompts: Sequence[Prompt]) -> torch.Tensor:
        """A row for each window of each prompt. All prompts of a batch have the same number of windows."""
        if prompts[0].windows == 1:
            return super().token_ids(tokenizer, model, prompts)
        rows, length = [], self.padded_length(model.config)
        for prompt in prompts:
            ids = _ids(tokenizer, prompt.text)
            for start in range(0, prompt.windows * self.token_limit, self.token_limit):
                row = [tokenizer.bos_token_id, *ids[start : start + self.token_limit], tokenizer.eos_token_id]
                rows.append(row + [tokenizer.pad_token_id] * (length - len(row)))
        return torch.tensor(rows, device=model.device)

    def layer_in_files(self, layer: str) -> str:
        return clip_key(layer, {}).key

    def file_key(self, name: str, config: ComponentConfig) -> FileKey:
        return clip_key(name, config)


class Prompter:
    """Turns texts into prompts, and knows which are too long."""

    def __init__(
        self,
        encoders: Sequence[TextEncoder],
        tokenizer_of: Callable[[TextEncoder], Any],
        most_windows: int,
        skipped: int,
        negative_prompt: str | None,
    ) -> None:
        """`tokenizer_of` is called only if a text might be too long, or an encoder is ragged."""
        self._encoders, self._most_windows, self._skipped = encoders, most_windows, skipped
        # The stock pipelines skip no layer for it.
        self.negative = None if negative_prompt is None else Prompt(negative_prompt)
        self._tokens = cache(lambda encoder, text: len(_ids(tokenizer_of(encoder), text)))
        self._length = cache(lambda text: encoders[-1].length(tokenizer_of(encoders[-1]), text))

    def caption(self, text: str) -> Prompt:
        """Captions share a batch only if they have as many windows, so ragged ones need no mask."""
        encoder, windows = self._encoders[0], 1
        if encoder.is_ragged and len(self._encoders) == 1:
            return Prompt(text, self._length(text))
        if self._is_over(encoder, text, encoder.token_limit):
            windows = math.ceil(self._tokens(encoder, text) / encoder.token_limit)
        return Prompt(text, min(windows, self._most_windows), self._skipped)

    def windows_read(self, text: str) -> int:
        """By the denoiser, which may take a ragged encoder's output through another."""
        return self._length(text) if self._encoders[-1].is_ragged else self.caption(text).windows

    def sample(self, text: str) -> Prompt:
        return Prompt(text, skipped=self._skipped)

    def beside(self, prompt: Prompt, references: Iterable[Picture]) -> Prompt:
        """An edit's prompt."""
        return prompt._replace(pictures=(*references,)) if self._encoders[0].sees_references else prompt

    def truncation_notes(self, captions: dict[str, str], samples: Collection[str]) -> Iterator[str]:
        """`captions` are by their image's name. Of encoders with the same limit, only the first is named."""
        first_with_limit: dict[int, TextEncoder] = {}
        for encoder in self._encoders:
            first_with_limit.setdefault(encoder.token_limit, encoder)
        for limit, encoder in first_with_limit.items():
            longest = limit * self._most_windows
            if cut := [name for name, text in captions.items() if self._is_over(encoder, text, longest)]:
                yield warning(
                    f"the {encoder.name} reads only the first {longest} tokens, "
                    f"and cuts the caption of {some_of(cut, most=3)}."
                )
            if cut := [f'"{text[:30]}…"' for text in dict.fromkeys(samples) if self._is_over(encoder, text, limit)]:
                yield f"In samples, the {encoder.name} reads only the first {limit} tokens of {some_of(cut, most=3)}."

    def _is_over(self, encoder: TextEncoder, text: str, limit: int) -> bool:
        # No token is shorter than a byte, and T5 adds one for the first word.
        return len(text.encode(errors="replace")) >= limit and self._tokens(encoder, text) > limit


def read_by_the_denoiser(encoders: Sequence[TextEncoder]) -> list[TextEncoder]:
    return [encoder for encoder in encoders if all(other.reads != encoder.name for other in encoders)]


def side_by_side(states: torch.Tensor, prompts: Sequence[Prompt]) -> torch.Tensor:
    """The windows of each prompt, as one sequence."""
    return states.reshape(len(prompts), -1, states.shape[-1])


def _ids(tokenizer: Any, text: str) -> list[int]:
    return tokenizer(text, add_special_tokens=False, verbose=False).input_ids


def clip_key(name: str, config: ComponentConfig) -> FileKey:
    return FileKey(name if name.startswith("text_projection") else f"text_model.{canonical_name(name)}")


def open_clip_key(name: str, config: ComponentConfig) -> FileKey:
    rules = {
        r"^text_model\.": "",
        r"embeddings\.position_embedding\.weight": "positional_embedding",
        r"^embeddings\.": "",
        r"encoder\.layers": "transformer.resblocks",
        r"final_layer_norm": "ln_final",
        r"layer_norm(\d)": r"ln_\1",
        r"fc1": "c_fc",
        r"fc2": "c_proj",
        r"self_attn\.[qkv]_proj\.": "attn.in_proj_",
        r"self_attn": "attn",
        r"text_projection\.weight": "text_projection",
    }
    fused = re.search(r"\.([qkv])_proj\.", name)
    share = ("qkv".index(fused[1]), 3) if fused else None
    return FileKey(rewritten(name, rules), share, transposed=name.startswith("text_projection"))
