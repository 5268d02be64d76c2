"""The model card of a pushed run: its gallery, its settings, and code that draws the first picture."""

import json
import re
from collections.abc import Iterator, Mapping
from html import escape
from pathlib import Path

from huggingface_hub import ModelCardData

from nbkit.models.tokens import FILE_KEYS, Placeholders
from nbkit.storage.run_settings import public_name
from nbkit.storage.samples import Sample
from nbkit.training.exports.kohya import embedding_files
from nbkit.training.exports.result import Result

_LISTED = ("adapter", "rank", "alpha", "resolution", "optimizer", "learning_rate", "batch_size", "seed")


def model_card(result: Result, repo_id: str, files: Mapping[str, str], pictures: Mapping[str, Sample]) -> str:
    """`files` are the exports' names in the repository, by format; `pictures` are by their path there."""
    source, is_whole = result.family().source, result.is_whole_model
    base = "/".join(source.hub_id.split("/")[:2]) if source.hub_id else None
    shown = {path: sample for path, sample in pictures.items() if sample.step == result.step}
    data = ModelCardData(
        base_model=base,
        library_name="diffusers",
        pipeline_tag="text-to-image",
        tags=["text-to-image", "diffusers", "nbkit", *([] if is_whole else ["lora", "template:diffusion-lora"])],
        instance_prompt=result.trigger,
        widget=[{"text": sample.prompt, "output": {"url": path}} for path, sample in shown.items()] or None,
    )
    kind = (
        "fine-tune"
        if is_whole
        else "LCM-LoRA"
        if result.config.lcm
        else result.config.adapter.capitalize().replace("ra", "RA")
    )
    trigger = f" Call it up with {_text(result.trigger)}." if result.trigger and not result.config.lcm else ""
    code = "\n".join(_snippet(result, repo_id, files["diffusers"], next(iter(shown.values()), None)))
    fence = "`" * max(3, *(len(run) + 1 for run in re.findall("`*", code)))
    listed = [name for name in _LISTED if not (is_whole and name in ("rank", "alpha"))]
    parts = [
        f"---\n{data.to_yaml()}\n---",
        f"# {repo_id.rpartition('/')[2]}",
        f"<p>A {kind} of {_text(base or public_name(result.settings['model']))}, trained for {result.step} steps with "
        f"nbkit.{trigger} The base model's licence may apply to it.</p>",
        *_gallery(pictures),
        "## Use",
        f"{fence}python\n{code}\n{fence}",
        *(_for_other_tools(result, files["kohya"]) if "kohya" in files else ()),
        "## Settings",
        "\n".join(
            ["| Setting | Value |", "| --- | --- |", *(f"| {name} | {result.settings[name]} |" for name in listed)]
        ),
    ]
    return "\n\n".join(parts) + "\n"


def _gallery(pictures: Mapping[str, Sample]) -> Iterator[str]:
    steps = sorted({sample.step for sample in pictures.values()})
    rows: dict[tuple[int, str], dict[int, str]] = {}
    for path, sample in pictures.items():
        rows.setdefault((sample.seed, sample.prompt), {})[sample.step] = f'<img src="{path}" width="256">'
    heading = "".join(f"<th>{f'Step {step}' if step else 'Before training'}</th>" for step in steps)
    body = "".join(
        f"<tr><td>{_text(prompt)}</td>{''.join(f'<td>{images.get(step, chr(32))}</td>' for step in steps)}</tr>\n"
        for (_, prompt), images in rows.items()
    )
    yield from ["## Gallery", f"<table>\n<tr><th>Prompt</th>{heading}</tr>\n{body}</table>"] if rows else []


def _for_other_tools(result: Result, file: str) -> Iterator[str]:
    yield f"<p>For ComfyUI and Forge, download {_text(file)}.</p>"
    for word, embedding in embedding_files(result, Path(file)).items():
        yield (
            f"<p>Put {_text(f'embeddings/{embedding.name}')} in their folder of that name, and for {_text(word)} write "
            f"{_text(f'embedding:{embedding.stem}')} in ComfyUI, or {_text(embedding.stem)} in Forge.</p>"
        )


def _snippet(result: Result, repo_id: str, file: str, sample: Sample | None) -> Iterator[str]:
    config, family, settings = result.config, result.family(), result.settings
    source, tokens = family.source, Placeholders(config).tokens
    yield "import diffusers\nimport torch\n"
    base = _literal(repo_id if result.is_whole_model else source.hub_id or public_name(settings["model"]))
    if result.is_whole_model:
        yield f"pipeline = diffusers.DiffusionPipeline.from_pretrained({base})"
    elif source.file:
        place = _literal(source.file.url or Path(source.name).name)
        if family.denoiser == "unet":
            yield f"pipeline = diffusers.{source.index['_class_name']}.from_single_file({place})"
        else:
            original = _literal(family.layout.original)
            yield f"transformer = diffusers.FluxTransformer2DModel.from_single_file({place})"
            yield f"pipeline = diffusers.DiffusionPipeline.from_pretrained({original}, transformer=transformer)"
    else:
        pinned = "".join(
            f", {name}={_literal(settings[name])}" for name in ("revision", "variant") if settings.get(name)
        )
        yield f"pipeline = diffusers.DiffusionPipeline.from_pretrained({base}{pinned})"
    if not result.is_whole_model:
        yield from _adapter_lines(result, repo_id, file, tokens)
    yield 'pipeline.to("cuda" if torch.cuda.is_available() else "cpu")'
    prompt = sample.prompt if sample else Placeholders(config).expand(config.prompt or result.trigger or "")
    skipped = family.skipped_layers(config.clip_skip)
    arguments = [
        _literal(prompt),
        f"width={settings['resolution']}",
        f"height={settings['resolution']}",
        f"num_inference_steps={sample.sample_steps if sample else settings['sample_steps']}",
        f"guidance_scale={sample.sample_guidance if sample else settings['sample_guidance']}",
        *[f"clip_skip={skipped}"] * bool(skipped),
        f"generator=torch.Generator().manual_seed({sample.seed if sample else config.seed})",
    ]
    yield "image = pipeline(\n" + "".join(f"    {argument},\n" for argument in arguments) + ").images[0]"


def _adapter_lines(result: Result, repo_id: str, file: str, tokens: list[str]) -> Iterator[str]:
    family, repository = result.family(), _literal(repo_id)
    if vae := result.settings.get("vae"):
        yield f"# Trained with the VAE {_literal(public_name(vae))}."
    if result.config.lcm or family.source.scheduler_changes:
        scheduler = "LCMScheduler" if result.config.lcm else family.source.index["scheduler"][1]
        changes = "".join(f", {name}={value!r}" for name, value in family.source.scheduler_changes.items())
        yield f"pipeline.scheduler = diffusers.{scheduler}.from_config(pipeline.scheduler.config{changes})"
    yield f"pipeline.load_lora_weights({repository}, weight_name={_literal(file)})"
    if tokens:
        embeddings = _literal(file.removesuffix(".safetensors") + "_emb.safetensors")
        yield "\nfrom huggingface_hub import hf_hub_download\nfrom safetensors.torch import load_file\n"
        yield f"rows = load_file(hf_hub_download({repository}, {embeddings}))"
        for encoder in family.clip_encoders:
            parts = (
                f"text_encoder=pipeline.{encoder}, tokenizer=pipeline.{encoder.replace('text_encoder', 'tokenizer')}"
            )
            yield f'pipeline.load_textual_inversion(rows["{FILE_KEYS[encoder]}"], token={json.dumps(tokens)}, {parts})'


def _literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def _text(text: str) -> str:
    """Markdown and mathematics are not read within this."""
    return f"<code>{escape(' '.join(text.split()))}</code>"
