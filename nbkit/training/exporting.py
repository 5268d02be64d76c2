"""Writing a run's result: a LoRA file with any new tokens beside it, or a whole pipeline folder."""

import json
from pathlib import Path

from nbkit.models.loading import load_scheduler, load_tokenizer, load_weights, tokenizer_of, without_progress_bars
from nbkit.models.resident import free_memory
from nbkit.models.tokens import FILE_KEYS, ROWS, Placeholders
from nbkit.storage.files import Tensors, replacing_folder
from nbkit.storage.lora_files import LoraFile, write_lora
from nbkit.storage.run_folder import RunFolder
from nbkit.training.setup import Setup


def export(setup: Setup, tensors: Tensors, folder: RunFolder, step: int) -> Path:
    whole = setup.config.adapter == "none"
    path = folder.export_path(step, "" if whole else ".safetensors")
    if not folder.read_only:
        (_write_pipeline if whole else _write_adapter)(setup, tensors, path)
    return path


def how_to_use(setup: Setup) -> list[str]:
    """What the export needs beyond loading it."""
    hints = [
        f"Write {tokens} for {word} in prompts; the new tokens are in the _emb file beside it."
        for word, tokens in Placeholders(setup.config).meanings.items()
    ]
    return hints + ["Use it with LCMScheduler, about 4 steps and guidance_scale=1."] * setup.config.lcm


def _write_adapter(setup: Setup, tensors: Tensors, path: Path) -> None:
    on_host = {name: tensor.cpu().contiguous() for name, tensor in tensors.items()}
    rows = {key: on_host.pop(f"{name}.{ROWS}") for name, key in FILE_KEYS.items() if f"{name}.{ROWS}" in on_host}
    adapters = {adapter.component: adapter.peft_settings for adapter in setup.weights.adapters}
    write_lora(path, LoraFile(on_host, adapters, rows, Placeholders(setup.config).tokens, setup.config.lcm))


def _write_pipeline(setup: Setup, tensors: Tensors, path: Path) -> None:
    """One component at a time, for the host's memory."""
    family, source, plan = setup.family, setup.family.source, setup.plan.for_export()
    with replacing_folder(path) as folder, without_progress_bars():
        for component in family.weighted_components:
            model = load_weights(source, component, plan)
            for name, parameter in model.named_parameters():
                parameter.data = tensors.get(f"{component}.{name}", parameter.data).cpu()
            model.save_pretrained(folder / component)
            del model
            free_memory()
        for name in family.text_encoders:
            load_tokenizer(source, name).save_pretrained(folder / tokenizer_of(name))
        load_scheduler(source).save_pretrained(folder / "scheduler")
        written = {item.name for item in folder.iterdir()}
        absent = {name: [None, None] for name, entry in source.index.items() if isinstance(entry, list)}
        index = source.index | {name: absent[name] for name in absent.keys() - written} | family.pipeline_options()
        (folder / "model_index.json").write_text(json.dumps(index, indent=2))
