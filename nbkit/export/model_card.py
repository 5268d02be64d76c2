"""The README.md of a pushed export: its gallery, its settings, and code that generates with it."""

import json
import re
from collections.abc import Iterator, Mapping
from html import escape
from pathlib import Path

from huggingface_hub import ModelCardData

from nbkit.adapters.lora_file import embeddings_beside
from nbkit.adapters.tokens import Placeholders, embedding_key
from nbkit.config.privacy import without_paths
from nbkit.export.kohya import embedding_files
from nbkit.export.result import Result
from nbkit.families.base import Family
from nbkit.families.opening import open_sample_model
from nbkit.loading.newer_diffusers import RELEASE
from nbkit.objectives import objective_of
from nbkit.storage import pins
from nbkit.storage.samples import Sample
from nbkit.storage.settings import locations_in, public_name

_SETTINGS_ON_CARD = ("adapter", "rank", "alpha", "resolution", "optimizer", "learning_rate", "batch_size", "seed")


def model_card(result: Result, repo_id: str, files: Mapping[str, str], pictures: Mapping[str, Sample]) -> str:
    """`files` are the exports' names in the repository, by format; `pictures` are by their path there."""
    source, is_whole = result.family().source, result.is_whole_model
    base = "/".join(source.hub_id.split("/")[:2]) if source.hub_id else None
    shown = {path: sample for path, sample in pictures.items() if sample.step == result.step}
    task = "image-to-image" if result.is_edit else "text-to-image"
    tags = [task, "diffusers", "nbkit"]
    if not is_whole:
        tags += ["lora", "template:diffusion-lora"]
    data = ModelCardData(
        base_model=base,
        library_name="diffusers",
        pipeline_tag=task,
        tags=tags,
        instance_prompt=result.trigger,
        widget=[{"text": sample.prompt, "output": {"url": path}} for path, sample in shown.items()] or None,
    )
    kind = result.objective.title or ("fine-tune" if is_whole else result.adapter.title)
    trigger = f" Prompt it with {_code(result.trigger)}." if result.trigger else ""
    sibling = f" Generate with {_code(result.sample_model)}, as the gallery did." if result.sample_model else ""
    code = "\n".join(_snippet(result, repo_id, files["diffusers"], next(iter(shown.values()), None)))
    fence = "`" * max(3, *(len(run) + 1 for run in re.findall("`*", code)))
    listed = [name for name in _SETTINGS_ON_CARD if not (is_whole and name in ("rank", "alpha"))]
    parts = [
        f"---\n{data.to_yaml()}\n---",
        f"# {repo_id.rpartition('/')[2]}",
        f"<p>A {kind} of {_code(base or public_name(result.settings['model']))}, trained for {result.step} steps with "
        f"nbkit.{trigger}{sibling} The base model's licence may apply to it.</p>",
        *_gallery(pictures),
        "## Use",
        f"{fence}python\n{code}\n{fence}",
    ]
    if "kohya" in files:
        parts += _for_other_tools(result, files["kohya"])
    table = ["| Setting | Value |", "| --- | --- |", *(f"| {name} | {result.settings[name]} |" for name in listed)]
    parts += ["## Settings", "\n".join(table)]
    return "\n\n".join(parts) + "\n"


def _gallery(pictures: Mapping[str, Sample]) -> Iterator[str]:
    if not pictures:
        return
    steps = sorted({sample.step for sample in pictures.values()})
    rows: dict[tuple[int, str, float], dict[int, str]] = {}
    for path, each in pictures.items():
        rows.setdefault((each.seed, each.prompt, each.strength), {})[each.step] = f'<img src="{path}" width="256">'
    titles = [f"Step {step}" if step else "Before training" for step in steps]
    lines = ["<tr><th>Prompt</th>" + "".join(f"<th>{title}</th>" for title in titles) + "</tr>"]
    for (_, prompt, strength), images in rows.items():
        cells = [
            _code(prompt) + (f" at {strength:g}" if strength != 1 else ""),
            *(images.get(step, " ") for step in steps),
        ]
        lines.append("<tr>" + "".join(f"<td>{cell}</td>" for cell in cells) + "</tr>")
    yield "## Gallery"
    yield "\n".join(["<table>", *lines, "</table>"])


def _for_other_tools(result: Result, file: str) -> Iterator[str]:
    yield f"<p>For {result.tools}, download {_code(file)}.</p>"
    for word, embedding in embedding_files(result, Path(file)).items():
        yield (
            f"<p>Put {_code(f'embeddings/{embedding.name}')} in their folder of that name, and for {_code(word)} write "
            f"{_code(f'embedding:{embedding.stem}')} in ComfyUI, or {_code(embedding.stem)} in Forge.</p>"
        )


def _snippet(result: Result, repo_id: str, file: str, sample: Sample | None) -> Iterator[str]:
    """It uses the model that generated the gallery."""
    config = result.config
    with pins.pinned(dict(result.details.commits)):
        family = open_sample_model(config, result.family(), needs_weights=False)
    yield "import diffusers\nimport torch"
    yield from _pipeline_lines(result, family, repo_id, file)
    if sampler := sample.sampler if sample else config.sampler:
        scheduler, options = family.samplers[sampler]
        yield f"pipeline.scheduler = diffusers.{scheduler}.from_config(pipeline.scheduler.config{_keywords(options)})"
    if sample:
        prompt, negative, seed = sample.prompt, sample.negative_prompt, sample.seed
        size, steps, guidance = sample.image.size, sample.sample_steps, sample.sample_guidance
    else:
        prompt = Placeholders(config).expand(without_paths(config.prompt) or result.trigger or "")
        negative, seed = without_paths(config.sample_negative_prompt), config.seed
        side = result.settings["resolution"]
        usual = objective_of(config.replace(sample_model=None)).hyperparameters(family)
        size = config.sample_width or side, config.sample_height or side
        steps, guidance = usual.sample_steps, usual.sample_guidance
    arguments = {"prompt": _literal(prompt), "width": size[0], "height": size[1], "num_inference_steps": steps}
    arguments |= {"guidance_scale": guidance, "generator": f"torch.Generator().manual_seed({seed})"}
    if negative:
        arguments["negative_prompt"] = _literal(negative)
    if skipped := family.skipped_layers(config.clip_skip):
        arguments["clip_skip"] = skipped
    if result.is_edit:
        count = len(sample.references) if sample else 1
        names = [f"to-edit-{number + 1}.png" for number in range(count)] if count > 1 else ["to-edit.png"]
        arguments["image"] = f"[diffusers.utils.load_image(name) for name in {json.dumps(names)}]"
    yield family.sample_code(arguments)


def _pipeline_lines(result: Result, family: Family, repo_id: str, file: str) -> Iterator[str]:
    source, is_whole = family.source, result.is_whole_model
    # The other settings are not the sibling's.
    settings = result.settings if family is result.family() and not is_whole else {}
    pinned = {name: value for name in ("revision", "variant") if (value := settings.get(name))}
    name = source.hub_id or (source.file.file_name if source.file else Path(source.name).name)
    base = _literal(repo_id if is_whole else (source.file and source.file.url) or name)
    loading: str | None = family.folder_code(base + _keywords(pinned))
    if source.file and not is_whole:
        is_for_diffusers = source.quantization(family.denoiser) in (None, "fp8", "nf4", "gguf")
        loading = family.single_file_code(base) if is_for_diffusers else None
    if loading and (is_whole or result.adapter.diffusers_loads) and not family.facts.newer_classes:
        yield f"\n{loading}"
        yield from () if is_whole else _adapter_lines(result, repo_id, file, Placeholders(result.config).tokens)
        yield 'pipeline.to("cuda" if torch.cuda.is_available() else "cpu")'
        return
    of_model = ("components_from", "prediction_type", "zero_terminal_snr")
    pinned |= {name: value for name in of_model if (value := settings.get(name))}
    if source.file and family.facts.siblings and not is_whole:
        pinned["distilled"] = family.is_distilled
    if pinned.get("components_from"):
        pinned["components_from"] = public_name(pinned["components_from"])
    if pinned:
        base = f'nbkit.Config(model={base}{_keywords(pinned)}, data="none", output="none")'
    yield "from huggingface_hub import snapshot_download\n\nimport nbkit\n"
    yield from _vae_remark(result)
    if family.facts.newer_classes:
        yield f"# diffusers alone needs release {RELEASE} and torchvision for this model."
    else:
        yield f"# diffusers alone cannot load {f'a {result.adapter.title}' if loading else 'this base model'}."
    yield f"folder = snapshot_download({_literal(repo_id)})"
    arguments = "folder" if is_whole else f"{base}, lora=folder + {_literal(f'/{file}')}"
    yield f"pipeline = nbkit.load_pipeline({arguments})"


def _vae_remark(result: Result) -> Iterator[str]:
    if vae := result.settings.get("vae"):
        yield f"# Trained with the VAE {_literal(public_name(vae))}."
    for name, location in locations_in(result.settings):
        if name == "text_encoder":
            yield f"# Trained with the text encoder {_literal(public_name(location))}."


def _adapter_lines(result: Result, repo_id: str, file: str, tokens: list[str]) -> Iterator[str]:
    family, repository = result.family(), _literal(repo_id)
    yield from _vae_remark(result)
    overrides = family.source.overrides.get("scheduler", {})
    if result.objective.scheduler or overrides:
        scheduler = result.objective.scheduler or family.source.index["scheduler"][1]
        yield f"pipeline.scheduler = diffusers.{scheduler}.from_config(pipeline.scheduler.config{_keywords(overrides)})"
    yield f"pipeline.load_lora_weights({repository}, weight_name={_literal(file)})"
    if tokens:
        embeddings = _literal(embeddings_beside(Path(file)).name)
        yield "\nfrom huggingface_hub import hf_hub_download\nfrom safetensors.torch import load_file\n"
        yield f"rows = load_file(hf_hub_download({repository}, {embeddings}))"
        for encoder in family.trained_encoders(result.config):
            parts = f"token={json.dumps(tokens)}, text_encoder=pipeline.{encoder.name}"
            parts += f", tokenizer=pipeline.{encoder.tokenizer}"
            yield f'pipeline.load_textual_inversion(rows["{embedding_key(encoder.name)}"], {parts})'
            yield f'clip = getattr(pipeline.{encoder.name}, "text_model", pipeline.{encoder.name})'
            yield f"clip.eos_token_id = pipeline.{encoder.tokenizer}.eos_token_id  # Pool at the end token, as trained."


def _keywords(values: Mapping[str, object]) -> str:
    return "".join(f", {name}={value!r}" for name, value in values.items())


def _literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def _code(text: str) -> str:
    """The Hub renders neither Markdown nor mathematics inside this tag."""
    return f"<code>{escape(' '.join(text.split()))}</code>"
