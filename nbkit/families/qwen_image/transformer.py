"""diffusers' transformer, with a way in for training. Import this once the family is installed.

The stock `forward` finds where the text and the images are from a mask. That reads several tensors back from the GPU
in each pass, and cannot be forecast. In training the places are known.
"""

from dataclasses import dataclass
from typing import Any

import diffusers
import torch
from diffusers.models.modeling_outputs import Transformer2DModelOutput

from nbkit.workarounds import call_block

Tensor = torch.Tensor


@dataclass
class _Turns:
    """In place of the rotary embedding's table for one axis, which no forecast would count."""

    size: int
    theta: float

    def to(self, _: object) -> "_Turns":
        return self

    def __getitem__(self, places: Tensor) -> Tensor:
        angles = places[:, None] * (1 / self.theta ** (torch.arange(0, self.size, 2, device=places.device) / self.size))
        return torch.polar(torch.ones_like(angles), angles)


class QwenImage21Transformer2DModel(diffusers.QwenImage21Transformer2DModel):
    """The name is kept, since configs and exports record it."""

    def forward(self, *args: Any, texts: list[Tensor] | None = None, **kwargs: Any) -> Any:
        self.pos_embed.freqs = [_Turns(size, self.pos_embed.theta) for size in self.pos_embed.axes_dim]
        return super().forward(*args, **kwargs) if texts is None else self._in_order(texts, *args)

    def _in_order(self, texts: list[Tensor], images: list[Tensor], timestep: Tensor) -> Transformer2DModelOutput:
        """A text comes before each image. The last image is the noisy one, and all have its size."""
        (height, width), device = images[0].shape[2:], timestep.device
        rows, columns = (torch.arange(side, device=device) - (side + 1) // 2 for side in (height, width))
        grid, parts, places, segments, start, place = torch.cartesian_prod(rows, columns), [], [], [], 0, 0
        for text, image in zip(texts, images, strict=True):
            parts += [self.txt_in(text), self.img_in(image.flatten(2).transpose(1, 2))]
            middle, after = start + text.shape[1], place + text.shape[1]
            places.append(torch.arange(place, after, device=device)[:, None].expand(-1, 3))
            places.append(torch.nn.functional.pad(grid, (1, 0), value=after))
            segments += [(start, middle, True), (middle, middle + len(grid), False)]
            start, place = middle + len(grid), after + max(height, width)
        states, axes = torch.cat(parts, dim=1), zip(self.pos_embed.freqs, torch.cat(places).T, strict=True)
        turns = torch.cat([table[axis] for table, axis in axes], dim=1)
        is_noisy = torch.arange(start, device=device) >= middle
        time = self.time_text_embed(torch.cat([timestep, timestep.new_zeros(1)]).to(states.dtype), states)
        arguments = self.modulation(time), turns, None, is_noisy, None, None, None, segments[:-1], None
        for block in self.transformer_blocks:
            states = call_block(self, block, states, *arguments)
        output = self.proj_out(self.norm_out(states[:, middle:], time[:-1]))
        return Transformer2DModelOutput(output.transpose(1, 2).unflatten(2, (height, width)))
