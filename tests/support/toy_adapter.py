"""An adapter that nbkit does not know, in one file. It has no low-rank factors: it learns a gain for each output."""

import torch

from nbkit.adapters.base import Adapter


class Gain(Adapter):
    name, title, zero_part = "gain", "Gain", "gain"

    def initial_tensors(self, layer, shape):
        return {"gain": torch.zeros(shape[0])}

    def forward(self, layer, input, output):
        return output * (1 + layer.tensors["gain"])

    @classmethod
    def peft_settings(cls, config):
        return {"peft_type": "GAIN"}

    @classmethod
    def kohya_tensors(cls, layers, config):
        gains = [layer.trained.get("gain", torch.zeros(layer.shape[0])) for layer in layers]
        return {"row_gain": torch.cat([layer.in_file_order(gain) for layer, gain in zip(layers, gains, strict=True)])}
