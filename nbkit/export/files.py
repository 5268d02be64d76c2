"""Exporting to a file or a folder in the run's `exports`, and telling the user how to use it."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import count
from pathlib import Path

from nbkit.adapters.lora_file import embeddings_beside
from nbkit.adapters.tokens import Placeholders
from nbkit.errors import Error
from nbkit.events import say
from nbkit.export.diffusers_lora import write_diffusers_lora
from nbkit.export.existing import is_free_for
from nbkit.export.kohya import embedding_files, write_kohya_lora
from nbkit.export.result import Result
from nbkit.export.whole_model import write_pipeline, write_single_file
from nbkit.numerics.precision import EXPORTED, require_finite


def export(result: Result, format: str, precision: str) -> Path:
    if format not in ("diffusers", "kohya"):
        raise Error(f'There is no export format {format!r}. Use "diffusers", or "kohya" for ComfyUI, Forge and A1111.')
    if precision not in EXPORTED:
        raise Error(f'An export cannot be in {precision!r}. Use "fp32" or "fp16".')
    path = write_export(result, format, precision)
    sentences = [f"Exported {path}."]
    if (done := result.details.step) < (total := result.settings["steps"]):
        sentences.append(f"The run is unfinished: step {done} of {total}.")
    sentences += _advice_for_other_tools(result, path) if format == "kohya" else _advice_for_diffusers(result)
    if result.sample_model:
        sentences.append(f"It also fits the distilled {result.sample_model}, which made the gallery in fewer steps.")
    if result.trigger and not result.config.placeholders:
        sentences.append(f'Prompt it with "{result.trigger}".')
    result.run.writer.flush()
    say(" ".join(sentences))
    return path


def export_for_download(result: Result) -> dict[Path, str]:
    """Exports both formats. Returns each file or folder with what it is for, the most wanted first."""
    for_diffusers = export(result, "diffusers", "fp16" if result.is_whole_model else "fp32")
    for_others = export(result, "kohya", "fp16")
    files = {for_others: f"for {result.tools}"}
    files |= {path: f"the embedding of {word}" for word, path in embedding_files(result, for_others).items()}
    files[for_diffusers] = "for diffusers"
    if result.config.placeholders:
        files[embeddings_beside(for_diffusers)] = "its new tokens"
    return files


def write_export(result: Result, format: str, precision: str) -> Path:
    """Another branch of the run may have exported the same step. Its file stays, and this one gets a number."""
    result.require_learned()
    require_finite(result.tensors, result.step)
    run, dtype = result.run, EXPORTED[precision]
    if result.is_whole_model:
        write = write_single_file if format == "kohya" else write_pipeline
    else:
        write = write_kohya_lora if format == "kohya" else write_diffusers_lora
    stem = f"exports/{run.path.name}-step-{result.step:06}"
    if format == "kohya":
        stem += "-kohya"
    if precision == "fp16":
        stem += "-fp16"
    suffix = "" if write is write_pipeline else ".safetensors"
    names = (f"{stem}-{number}{suffix}" if number > 1 else stem + suffix for number in count(1))
    run.writer.is_responsive()  # After this, `find` skips a run folder that hangs.
    name = next(name for name in names if is_free_for(result, run.writer.find(run.path / name)))
    if run.read_only:
        return run.path / name
    on_host = replace(result, tensors={name: tensor.cpu() for name, tensor in result.tensors.items()})
    if result.is_whole_model:
        numbers = result.family().parameter_count()
    else:
        on_host = replace(on_host, tensors=result.adapter.without_blank_layers(on_host.tensors))
        numbers = sum(tensor.numel() for tensor in on_host.tensors.values())
    return run.writer.write_now(name, lambda path: write(on_host, dtype, path), numbers * dtype.itemsize)


def _advice_for_diffusers(result: Result) -> Iterator[str]:
    config = result.config
    how = "DiffusionPipeline.from_pretrained" if result.is_whole_model else "pipeline.load_lora_weights"
    if result.is_whole_model and result.architecture.is_modular:
        how = "ModularPipeline.from_pretrained, then to load_components as pretrained_model_name_or_path"
    if result.is_whole_model or result.adapter.diffusers_loads:
        yield f"That is for diffusers: give it to {how}, or to nbkit.load_pipeline."
    else:
        yield f"That is for diffusers. Few of its pipelines load a {result.adapter.title}, so use nbkit.load_pipeline."
    if result.is_whole_model and (caveat := result.architecture.pipeline_caveat):
        yield caveat
    for word, tokens in Placeholders(config).meanings.items():
        yield f"Write {tokens} for {word} in prompts; the new tokens are in the _emb file beside it."
    if config.clip_skip and (skipped := result.architecture.skipped_layers(config.clip_skip)):
        yield f"Call the pipeline with clip_skip={skipped}, which is how diffusers counts."
    if result.details.fp32_blocks:
        yield "This model overflows in fp16: use nbkit.load_pipeline, or run it in a higher precision, such as fp32."
    if usage := result.objective.usage_in_diffusers:
        yield f"Use it with {usage}."


def _advice_for_other_tools(result: Result, path: Path) -> Iterator[str]:
    config = result.config
    comfy, webui = ("checkpoints", "Stable-diffusion") if result.is_whole_model else ("loras", "Lora")
    family = result.architecture
    if result.is_whole_model and family.has_bare_files:
        comfy = "diffusion_models"
    caveat = None if result.is_whole_model else result.adapter.a1111_caveat
    tools = "Forge and A1111" if family.runs_in_a1111 and not caveat else "Forge"
    others = f", and for {tools}, in models/{webui}" if family.runs_in_forge else ""
    yield f"That is for ComfyUI, in its folder models/{comfy}{others}."
    if result.further_tools:
        yield f"These take it too: {', '.join(result.further_tools)}."
    if family.runs_in_a1111 and caveat:
        yield caveat
    for word, file in embedding_files(result, path).items():
        yield (
            f"Put {file.parent.name}/{file.name} in the folder called embeddings, and for {word} write "
            f"embedding:{file.stem} in ComfyUI, or {file.stem} elsewhere."
        )
    if config.placeholders and family.new_tokens_caveat:
        yield family.new_tokens_caveat
    if config.clip_skip:
        yield f"Set clip skip to {config.clip_skip}."
    if result.details.fp32_blocks:
        yield "This model overflows in fp16: run it in a higher precision, such as fp32."
    if usage := result.objective.usage_elsewhere:
        yield f"Use it with {usage}."
