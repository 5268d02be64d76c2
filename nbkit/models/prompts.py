"""How texts become an encoder's input.

A caption longer than CLIP's 75 tokens is read in several windows, as ComfyUI and A1111 read a long prompt, and a short
one in a single window. A sample's prompt is cut to one, because the stock pipeline cuts it.
"""

import math
from collections.abc import Iterable, Iterator, Sequence
from functools import cache
from typing import TYPE_CHECKING, Any, NamedTuple

import torch

from nbkit.config import Config
from nbkit.errors import some_of

if TYPE_CHECKING:
    from nbkit.models.families.base import Family

# CLIP's 77 positions, less the marks for the start and the end.
WINDOW = 75


class Prompt(NamedTuple):
    text: str
    windows: int = 1
    # CLIP's layers that are left out, beyond those that the family always leaves out.
    skipped: int = 0


class Prompter:
    def __init__(self, family: "Family", config: Config, tokenizers: dict[str, Any]) -> None:
        """`tokenizers` are those that have been given new tokens. Others load only if a text might be too long."""
        self._family, self._skipped = family, family.skipped_layers(config.clip_skip)
        self._most_windows = config.caption_tokens // WINDOW if family.reads_long_captions else 1
        tokenizer = cache(lambda name: tokenizers.get(name) or family.tokenizer(name))
        self._tokens = cache(lambda name, text: len(_ids(tokenizer(name), text)))

    def caption(self, text: str) -> Prompt:
        encoder = self._family.text_encoders[0]
        windows = math.ceil(self._tokens(encoder, text) / WINDOW) if self._is_over(encoder, text, WINDOW) else 1
        return Prompt(text, min(windows, self._most_windows), self._skipped)

    def sample(self, text: str) -> Prompt:
        return Prompt(text, skipped=self._skipped)

    def negative(self) -> Prompt | None:
        """The stock pipelines skip no layer for it."""
        text = self._family.negative_prompt()
        return None if text is None else Prompt(text)

    def cuts(self, captions: dict[str, str], samples: Iterable[str]) -> Iterator[str]:
        """A note for each encoder that reads only the start of some. `captions` are by their image's name."""
        for encoder, limit in self._family.token_limits().items():
            longest = limit * self._most_windows
            if cut := [name for name, text in captions.items() if self._is_over(encoder, text, longest)]:
                names = some_of(cut, most=3)
                yield f"WARNING: the {encoder} reads only the first {longest} tokens, and cuts the caption of {names}."
            if cut := [f'"{text[:30]}…"' for text in dict.fromkeys(samples) if self._is_over(encoder, text, limit)]:
                yield f"In samples, the {encoder} reads only the first {limit} tokens of {some_of(cut, most=3)}."

    def _is_over(self, encoder: str, text: str, limit: int) -> bool:
        # No token is shorter than a byte, and T5 adds one for the first word.
        return len(text.encode(errors="replace")) >= limit and self._tokens(encoder, text) > limit


def token_ids(tokenizer: Any, encoder: Any, prompts: Sequence[Prompt], length: int | None = None) -> torch.Tensor:
    """A row for each window of each prompt. The prompts of a batch have as many windows as each other."""
    length = length or encoder.config.max_position_embeddings
    if prompts[0].windows == 1:
        texts = [prompt.text for prompt in prompts]
        rows = tokenizer(texts, padding="max_length", max_length=length, truncation=True).input_ids
    else:
        rows = []
        for prompt in prompts:
            ids = _ids(tokenizer, prompt.text)
            for start in range(0, prompt.windows * WINDOW, WINDOW):
                row = [tokenizer.bos_token_id, *ids[start : start + WINDOW], tokenizer.eos_token_id]
                rows.append(row + [tokenizer.pad_token_id] * (length - len(row)))
    return torch.tensor(rows, device=encoder.device)


def side_by_side(states: torch.Tensor, prompts: Sequence[Prompt]) -> torch.Tensor:
    """The windows of each prompt, as one sequence."""
    return states.reshape(len(prompts), -1, states.shape[-1])


def _ids(tokenizer: Any, text: str) -> list[int]:
    return tokenizer(text, add_special_tokens=False, verbose=False).input_ids
