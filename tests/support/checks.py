"""Ways to watch the real libraries while nbkit drives them."""

import inspect
import json
from contextlib import contextmanager
from types import SimpleNamespace

import diffusers
import numpy as np
import torch

import nbkit
from nbkit.models.adapter import ignore_outdated_torchao

DENOISERS = (diffusers.UNet2DConditionModel, diffusers.FluxTransformer2DModel)


def finished(config):
    trainer = nbkit.Trainer(config)
    trainer.run()
    return trainer


def same_bits(first, second):
    return first.keys() == second.keys() and all(torch.equal(first[name], second[name]) for name in first)


def has_learned(trainer):
    return all(tensor.any() for name, tensor in trainer.weights().items() if "lora_B" in name and ".to_v." in name)


@contextmanager
def calls_to(*classes, then=None):
    """Records each forward pass of these modules. `then(call)` may replace the output."""
    calls = []

    def record(module, args, kwargs, output):
        if isinstance(module, classes):
            inputs = inspect.signature(module.forward).bind(*args, **kwargs).arguments
            calls.append(SimpleNamespace(module=module, output=output, **inputs))
            return then(calls[-1]) if then else None

    hook = torch.nn.modules.module.register_module_forward_hook(record, with_kwargs=True)
    try:
        yield calls
    finally:
        hook.remove()
        # torch leaves this entry behind, and then warns about global hooks.
        torch.nn.modules.module._global_forward_hooks_with_kwargs.pop(hook.id, None)


def stock_pipeline(model):
    ignore_outdated_torchao()
    pipeline = diffusers.DiffusionPipeline.from_pretrained(model, torch_dtype=torch.float32)
    pipeline.set_progress_bar_config(disable=True)
    return pipeline


def redraw(pipeline, sample):
    return pipeline(
        sample.prompt,
        width=sample.image.width,
        height=sample.image.height,
        num_inference_steps=sample.sample_steps,
        guidance_scale=sample.sample_guidance,
        generator=torch.Generator().manual_seed(sample.seed),
    ).images[0]


def difference(first, second):
    """For each pixel and channel, in levels of 255."""
    return np.abs(np.asarray(first, dtype=float) - np.asarray(second, dtype=float))


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def snapshot(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()}
