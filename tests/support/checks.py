"""Ways to watch the real libraries while nbkit drives them."""

import inspect
import json
import shutil
import signal
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

import diffusers
import numpy as np
import torch
import transformers
from diffusers.models.transformers import transformer_cosmos
from diffusers.utils import is_torchvision_available
from safetensors.torch import load_file
from torch.optim.optimizer import register_optimizer_step_pre_hook

import nbkit
from nbkit.demo.tiny_models import is_installed
from nbkit.families import FAMILIES
from nbkit.families.base import Family
from nbkit.families.qwen_vl import Qwen3VLProcessor
from nbkit.numerics.quantization import QuantizedLinear
from nbkit.storage.checkpoints import with_ids
from nbkit.storage.checksummed import read_verified, write_verified

HAS_KAGGLES_VERSIONS = transformers.__version__.startswith("5.0.")
NEWER = [facts for facts in FAMILIES if facts.newer_classes and Family.is_installed(facts)]
for facts in NEWER:
    Family.install(facts)
DENOISERS = (
    diffusers.UNet2DConditionModel,
    diffusers.FluxTransformer2DModel,
    diffusers.Flux2Transformer2DModel,
    diffusers.ZImageTransformer2DModel,
    diffusers.CosmosTransformer3DModel,
    *([diffusers.Krea2Transformer2DModel] if is_installed("krea") else []),
    *(getattr(diffusers, name) for facts in NEWER for name in facts.newer_classes if "Transformer" in name),
)

# diffusers' own Anima transformer resizes its padding mask with torchvision, which only some environments have.
if not is_torchvision_available():
    transformer_cosmos.transforms = SimpleNamespace(
        functional=SimpleNamespace(
            resize=lambda mask, size, interpolation: torch.nn.functional.interpolate(mask, size)
        ),
        InterpolationMode=SimpleNamespace(NEAREST=None),
    )


def finished(config):
    trainer = nbkit.Trainer(config)
    trainer.run()
    return trainer


def straight_and_resumed(config, stop_at):
    """Two finished trainers. The second carries on from a copy of the first's folder, as it was at that step."""
    straight = nbkit.Trainer(config.replace(output=f"{config.output}-straight"))
    straight.run(steps=stop_at)
    shutil.copytree(straight.config.output, config.output)
    straight.run()
    return straight, finished(config)


def same_bits(first, second):
    assert first or second, "there are no tensors to compare"
    return first.keys() == second.keys() and all(torch.equal(first[name], second[name]) for name in first)


def assert_has(config, **expected):
    found = {name: getattr(config, name) for name in expected}
    assert found == expected, found


def kinds_in(module):
    return {layer.kind for layer in module.modules() if isinstance(layer, QuantizedLinear)}


def flat(tensors):
    return torch.cat([tensor.flatten() for tensor in (tensors.values() if isinstance(tensors, dict) else tensors)])


def distance(tensors, reference):
    """Relative to the reference's length."""
    return ((flat(tensors) - flat(reference)).norm() / flat(reference).norm()).item()


def gradients(trainer):
    """Makes a step, and returns what its optimizer was given, by name."""
    seen = []

    def keep(optimizer, *_):
        parameters = (parameter for group in optimizer.param_groups for parameter in group["params"])
        seen.extend(None if parameter.grad is None else parameter.grad.clone() for parameter in parameters)

    with register_optimizer_step_pre_hook(keep):
        trainer.step()
    found = {name: gradient for name, gradient in zip(trainer.weights(), seen, strict=True) if gradient is not None}
    assert found, "no tensor got a gradient"
    return found


def has_learned(trainer):
    """Whether every value projection of the denoiser has learned, and some of each text encoder that is trained.

    Weight decay only shrinks a number, so one that has grown was moved by a gradient.
    """
    is_whole, grown = trainer.config.adapter == "none", {}
    for name, tensor in trainer.weights().items():
        component, _, key = name.partition(".")
        # Only an edit reaches the blocks for references.
        if ".image_cond." not in name and (".to_v." in name or ".v_proj." in name) and (is_whole or ".lora_B." in name):
            start = _published(Path(trainer.config.model, component), key) if is_whole else torch.zeros(())
            grown.setdefault(component, []).append(bool((tensor.abs() > start.abs()).any()))
    denoiser = grown.pop("unet", None) or grown.pop("transformer", None)
    assert denoiser, "this run trains no value projection of its denoiser"
    # A text encoder's last layer may be unused.
    return all(denoiser) and all(map(any, grown.values()))


def _published(folder, key):
    (file,) = folder.glob("*.safetensors")
    tensors = {name.removeprefix("text_model."): tensor for name, tensor in load_file(file).items()}
    return tensors[key.removeprefix("text_model.")]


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


@contextmanager
def linear_matmuls():
    """Records each matmul of a linear layer or of an adapter's factor."""
    calls, linear = [], torch.nn.functional.linear

    def record(input, weight, bias=None):
        calls.append(SimpleNamespace(input=input, weight=weight, output=linear(input, weight, bias)))
        return calls[-1].output

    with patch("torch.nn.functional.linear", record):
        yield calls


def stock_pipeline(model):
    """transformers' processor for Qwen3-VL needs torchvision, so nbkit's takes its place."""
    index = Path(model, "modular_model_index.json")
    if Path(model, "processor").is_dir():
        pipeline = diffusers.QwenImage21Pipeline.from_pretrained(
            model, processor=Qwen3VLProcessor.from_pretrained(Path(model, "processor")), torch_dtype=torch.float32
        )
    elif index.is_file() and "Flux3" in index.read_text():
        entries = json.loads(index.read_text())
        del (steps := getattr(diffusers, entries["_blocks_class_name"])()).sub_blocks["prompt_upsampler"]
        pipeline = getattr(diffusers, entries["_class_name"])(steps, str(model))
        names = ["transformer", "vae", "text_encoder"]
        pipeline.load_components(names, pretrained_model_name_or_path=str(model), torch_dtype=torch.float32)
        folder = Path(model, entries["tokenizer"][2]["subfolder"])
        pipeline.register_components(tokenizer=Qwen3VLProcessor.from_pretrained(folder))
    elif index.is_file():
        pipeline = diffusers.ModularPipeline.from_pretrained(str(index.parent))
        pipeline.load_components(pretrained_model_name_or_path=str(model), torch_dtype=torch.float32)
    else:
        pipeline = diffusers.DiffusionPipeline.from_pretrained(model, torch_dtype=torch.float32)
    pipeline.set_progress_bar_config(disable=True)
    return pipeline


def stock_pipeline_with_export(trainer):
    """Loads the export as the manual says to, with diffusers alone."""
    config, path = trainer.config, trainer.export()
    if path.is_dir():
        return stock_pipeline(path)
    pipeline = stock_pipeline(config.model)
    pipeline.load_lora_weights(path)
    if config.lcm:
        pipeline.scheduler = diffusers.LCMScheduler.from_config(pipeline.scheduler.config)
    for key, rows in load_file(path.with_stem(f"{path.stem}_emb")).items() if config.placeholders else ():
        suffix = {"clip_l": "", "clip_g": "_2"}[key]
        pipeline.load_textual_inversion(
            rows,
            token=[f"<s{number}>" for number in range(len(rows))],
            text_encoder=getattr(pipeline, f"text_encoder{suffix}"),
            tokenizer=getattr(pipeline, f"tokenizer{suffix}"),
        )
    return pipeline


def regenerate(pipeline, sample, **more):
    arguments = more | {
        "prompt": sample.prompt,
        "width": sample.image.width,
        "height": sample.image.height,
        "num_inference_steps": sample.sample_steps,
        "generator": torch.Generator().manual_seed(sample.seed),
    }
    if isinstance(pipeline, diffusers.ModularPipeline):
        if hasattr(pipeline, "guider"):
            pipeline.update_components(guider=diffusers.ClassifierFreeGuidance(sample.sample_guidance))
        return pipeline(**arguments, output="images")[0]
    if hasattr(pipeline, "processor"):
        negative = "" if sample.sample_guidance > 1 else None
        return pipeline(**arguments, negative_prompt=negative, true_cfg_scale=sample.sample_guidance).images[0]
    return pipeline(**arguments, guidance_scale=sample.sample_guidance).images[0]


def prediction_of(call):
    """A denoiser's output. Z-Image's is a list of each image's."""
    return torch.stack(output) if isinstance(output := call.output[0], list) else output


def difference(first, second):
    """For each pixel and channel, in levels of 255."""
    return np.abs(np.asarray(first, dtype=float) - np.asarray(second, dtype=float))


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def snapshot(folder):
    assert folder.is_dir(), f"there is no folder {folder}"
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def files_that_hold(secret, folder):
    files = snapshot(folder)
    assert files, f"there is no file in {folder}"
    return [path for path, content in files.items() if secret.encode() in content]


def suffixes(names):
    return {Path(name).suffix for name in names}


def checkpoints_in(run):
    """Oldest first."""
    return [path for _, path in reversed(with_ids((run / "checkpoints").iterdir(), ".safetensors"))]


def forecast_of_a_step(trainer):
    """The bytes that a step is expected to take, beyond what stays between steps."""
    estimator, memory = trainer._planner.estimator, trainer._model.memory
    return estimator.training(memory) - estimator.at_rest(memory.base_weights)


def saved_steps(run):
    return [int(path.name.split("-")[1]) for path in checkpoints_in(run)]


def press_stop():
    signal.raise_signal(signal.SIGINT)


@contextmanager
def on_forward(number, action):
    """Does this at the end of the denoiser's nth forward pass."""
    with calls_to(*DENOISERS, then=lambda _: action() and None if len(calls) == number else None) as calls:
        yield calls


def forget(config, *names):
    """Makes the run one of a release that did not record these."""
    for path in checkpoints_in(Path(config.output)):
        tensors, details = read_verified(path)
        details["settings"] = {name: value for name, value in details["settings"].items() if name not in names}
        write_verified(path, dict(tensors), details)
