"""Writing a run's result: a LoRA file with any new tokens beside it, or a whole pipeline folder."""

import json
from contextlib import suppress
from itertools import count
from pathlib import Path

from safetensors import SafetensorError, safe_open

from nbkit.errors import Error
from nbkit.models.loading import load_scheduler, load_tokenizer, load_weights, tokenizer_of, without_progress_bars
from nbkit.models.resident import free_memory
from nbkit.models.tokens import FILE_KEYS, ROWS, Placeholders
from nbkit.storage.files import replacing_folder
from nbkit.storage.lora_files import LoraFile, read_lora, write_lora
from nbkit.storage.run_folder import RunFolder
from nbkit.storage.tensor_files import Tensors
from nbkit.training.setup import Setup
from nbkit.training.weights import require_finite

_LINEAGE = "_nbkit_lineage"  # diffusers passes over the keys of model_index.json that start with an underscore


def export(setup: Setup, tensors: Tensors, folder: RunFolder, step: int, lineage: str) -> Path:
    """Another branch of the run may have exported the same step. Its file stays, and this one gets a number."""
    require_finite(tensors, step)
    write, suffix = (_write_pipeline, "") if setup.config.adapter == "none" else (_write_adapter, ".safetensors")
    folder.outbox.answers()
    stem = f"exports/{folder.path.name}-step-{step:06}"
    names = (f"{stem}-{number}{suffix}" if number > 1 else stem + suffix for number in count(1))
    name = next(name for name in names if _lineage_of(folder.outbox.find(folder.path / name)) in (None, lineage))
    if folder.read_only:
        return folder.path / name
    return folder.outbox.place(name, lambda path: write(setup, tensors, lineage, path))


def _lineage_of(path: Path | None) -> str | None:
    """None where there is no whole export."""
    with suppress(Error, OSError, ValueError):
        if path and path.is_dir():
            return json.loads((path / "model_index.json").read_bytes()).get(_LINEAGE, "")
        return read_lora(path).lineage if path else None
    return None


def how_to_use(setup: Setup) -> list[str]:
    """What the export needs beyond loading it."""
    hints = [
        f"Write {tokens} for {word} in prompts; the new tokens are in the _emb file beside it."
        for word, tokens in Placeholders(setup.config).meanings.items()
    ]
    if setup.fp32_blocks:
        hints.append("This model overflows in fp16: use nbkit.load_pipeline, or run it in bf16 or fp32.")
    return hints + ["Use it with LCMScheduler, about 4 steps and guidance_scale=1."] * setup.config.lcm


def _write_adapter(setup: Setup, tensors: Tensors, lineage: str, path: Path) -> None:
    on_host = {name: tensor.cpu().contiguous() for name, tensor in tensors.items()}
    rows = {key: on_host.pop(f"{name}.{ROWS}") for name, key in FILE_KEYS.items() if f"{name}.{ROWS}" in on_host}
    adapters = {adapter.component: adapter.peft_settings for adapter in setup.weights.adapters}
    tokens = Placeholders(setup.config).tokens
    write_lora(path, LoraFile(on_host, adapters, rows, tokens, setup.config.lcm, setup.fp32_blocks, lineage))


def _write_pipeline(setup: Setup, tensors: Tensors, lineage: str, path: Path) -> None:
    """One component at a time, for the host's memory."""
    family, source, plan = setup.family, setup.family.source, setup.plan.for_export()
    with replacing_folder(path) as folder, without_progress_bars():
        for component in family.weighted_components:
            model = load_weights(source, component, plan)
            for name, parameter in model.named_parameters():
                parameter.data = tensors.get(f"{component}.{name}", parameter.data).cpu()
            try:
                model.save_pretrained(folder / component)
            except SafetensorError as error:  # how it reports a full disk
                raise OSError(str(error)) from None
            del model
            free_memory()
        for name in family.text_encoders:
            load_tokenizer(source, name).save_pretrained(folder / tokenizer_of(name))
        load_scheduler(source).save_pretrained(folder / "scheduler")
        written = {item.name for item in folder.iterdir()}
        absent = {name: [None, None] for name, entry in source.index.items() if isinstance(entry, list)}
        index = source.index | {name: absent[name] for name in absent.keys() - written} | family.pipeline_options()
        (folder / "model_index.json").write_text(json.dumps(index | {_LINEAGE: lineage}, indent=2))
        _require_readable(folder)


def _require_readable(folder: Path) -> None:
    """The libraries wrote these, and over its quota Drive cuts files short without an error."""
    try:
        for path in folder.rglob("*.json"):
            json.loads(path.read_bytes())
        for path in folder.rglob("*.safetensors"):
            with safe_open(path, "pt"):
                pass
    except (ValueError, SafetensorError):
        raise OSError("what was written does not read back") from None
