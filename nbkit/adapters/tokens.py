"""Pivotal tuning: new tokens that stand for a placeholder, named `<s0>`, `<s1>`, … as diffusers' scripts name them."""

import re
from typing import Any

import torch
from torch import nn

from nbkit.adapters.base import Trainable, empty_parameter
from nbkit.config import Config
from nbkit.numerics.precision import TRAINED
from nbkit.seeds import derive_seed
from nbkit.workarounds import pool_at_end_token

ROWS = "new_tokens"


def embedding_key(component: str) -> str:
    """The name of an encoder's rows in an embeddings file. diffusers' scripts fix those of the first two encoders."""
    return {"text_encoder": "clip_l", "text_encoder_2": "clip_g"}.get(component, component)


class Placeholders:
    def __init__(self, config: Config) -> None:
        per_word = config.tokens_per_placeholder
        self.tokens = [f"<s{number}>" for number in range(per_word * len(config.placeholders))]
        # Each word, and the text that takes its place.
        self.meanings = {
            word: "".join(self.tokens[number * per_word : (number + 1) * per_word])
            for number, word in enumerate(config.placeholders)
        }

    def expand(self, text: str) -> str:
        """Whole words only: TOK is not in TOKYO. Scripts without spaces, such as Chinese, may touch it."""
        if not self.meanings:
            return text
        words = "|".join(map(re.escape, sorted(self.meanings, key=len, reverse=True)))
        return re.sub(rf"(?<!\w)({words})(?!\w)", lambda match: self.meanings[match[0]], text, flags=re.ASCII)


class NewTokens(Trainable):
    """The new rows are a tensor of their own, so no other row has a gradient or decays."""

    def __init__(self, component: str, tokenizer: Any, tokens: list[str], seed: int) -> None:
        super().__init__(component)
        self._first_id, self._count = tokenizer.convert_tokens_to_ids(tokens[0]), len(tokens)
        self._tokenizer = tokenizer
        self._seed = derive_seed(seed, "tokens", component)
        self._rows = self.parameters[f"{component}.{ROWS}"] = empty_parameter()

    def attach(self, model: Any) -> None:
        table = model.get_input_embeddings()
        if not self._rows.numel():
            generator = torch.Generator().manual_seed(self._seed)
            rows = torch.randn(self._count, table.embedding_dim, generator=generator, dtype=TRAINED, device="cpu")
            self._rows.data = rows.to(table.weight.device) * table.weight.to(TRAINED).std()
        model.set_input_embeddings(_ExtendedEmbedding(table, self._rows, self._first_id))
        pool_at_end_token(model, self._tokenizer)


class _ExtendedEmbedding(nn.Module):
    def __init__(self, table: nn.Embedding, rows: nn.Parameter, first_id: int) -> None:
        super().__init__()
        self.table, self._first_id = table, first_id
        # Not registered: a model's dtype is read from its first parameter.
        self._lookup = lambda ids: nn.functional.embedding(ids, rows)

    def forward(self, ids: torch.Tensor) -> torch.Tensor:
        is_new = ids >= self._first_id
        old = self.table(ids.masked_fill(is_new, 0))
        new = self._lookup((ids - self._first_id).clamp(min=0))
        return torch.where(is_new.unsqueeze(-1), new.to(old.dtype), old)
