"""Finding which family a model belongs to, from its small files alone."""

from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from nbkit.config import Config
from nbkit.config.schema import in_effect, is_remote, text_encoder_files
from nbkit.errors import Error
from nbkit.families import FAMILIES, titles
from nbkit.families.base import Family
from nbkit.families.facts import Facts, load
from nbkit.families.siblings import find_distilled, question
from nbkit.loading.components import require_weights, shapes_of
from nbkit.loading.layouts import FilePart, Layout
from nbkit.loading.single_file import SingleFile, is_single_file
from nbkit.loading.source import ModelSource
from nbkit.storage.inputs import exists
from nbkit.storage.mirror import fetch
from nbkit.storage.missing import remedy_for


def open_model(config: Config, needs_weights: bool = True, is_for_a_run: bool = True) -> Family:
    """Detect and check a model from its small files alone."""
    fetch(*map(Path, (config.model, config.vae or "", *text_encoder_files(config))))
    family = _open_single_file(config, is_for_a_run) if is_single_file(config.model) else _open_folder(config)
    for location in text_encoder_files(config):
        _take_encoder(family, location)
    if needs_weights:
        require_weights(family.source, family.weighted_components, is_vae_replaced=bool(config.vae))
    return family


def open_sample_model(config: Config, family: Family, needs_weights: bool = True) -> Family:
    """The model for the samples. It takes the prompts that `family` encoded, which spares a large download."""
    if not in_effect(config, "sample_model"):
        return family
    if any(encoder.target_layers for encoder in family.text_encoders):
        raise Error(f"sample_model is for models with a distilled sibling, and not for {family.title}. Leave it out.")
    own = {"model": config.sample_model, "revision": None, "variant": None, "components_from": None}
    is_distilled = True if is_single_file(str(config.sample_model)) else None
    try:
        sibling = open_model(config.replace(**own, distilled=is_distilled), needs_weights)
    except Error as error:
        raise Error(f"sample_model cannot be opened. {error}") from None
    if type(sibling) is not type(family) or not _layers(sibling).items() >= _layers(family).items():
        raise Error(
            f"sample_model is {config.sample_model}, which has other layers than {config.model}, and cannot take its "
            "adapter. Give that model's distilled sibling, or leave sample_model out."
        )
    return sibling


def _layers(family: Family) -> dict[str, tuple[int, ...]]:
    return {name: tuple(tensor.shape) for name, tensor in family.skeleton(family.denoiser).named_parameters()}


def _open_folder(config: Config) -> Family:
    source = ModelSource(config)
    kind = source.index.get("_class_name")
    for facts in FAMILIES:
        if facts.has_pipeline(kind):
            return _with_smaller_file(load(facts.code)(facts, source, config), config)
    raise Error(f"{source.name} is a {kind}, which nbkit cannot train. Choose a text-to-image model of: {titles()}.")


def _with_smaller_file(family: Family, config: Config) -> Family:
    known, source, name = family.known, family.source, family.denoiser
    if not (known and known.smaller_file and family.layout) or config.revision or config.variant:
        return family
    if known.model.lower() == family.identity and not source.is_downloaded(name, half=False):
        # If that file has gone or changed, the model's own folder serves.
        with suppress(Error):
            file, part = SingleFile(known.smaller_file), family.layout.parts[name]
            file.require_whole(name, part, family.denoiser_config, shapes_of(family.skeleton(name)))
            source.in_files[name] = file, part
    return family


def _open_single_file(config: Config, is_for_a_run: bool) -> Family:
    file = SingleFile(config.model, config.revision)
    file.require_no_lora()
    for facts in FAMILIES:
        if layout := load(facts.code).layout_of(file):
            is_distilled, notes = _distillation_of(file, facts, layout, config, is_for_a_run)
            if is_distilled and layout.distilled:
                layout = replace(layout, original=layout.distilled)
            source = ModelSource(config, file, layout)
            if not facts.has_pipeline(source.index.get("_class_name")):
                raise Error(
                    f"components_from is {config.components_from or layout.original}, of another family than "
                    f"{file.name}. Give one like {layout.original}."
                )
            source.notes += notes
            if is_distilled is not None and facts.distilled_defaults:
                source.index["is_distilled"] = is_distilled
            _take_layers(source, file, layout)
            family = load(facts.code)(facts, source, config)
            if config.distilled not in (None, family.is_distilled):
                source.notes.append(f"distilled has no effect, because the layers of {file.file_name} show what it is.")
            return family
    raise file.unrecognised(titles(last="or"))


def _distillation_of(
    file: SingleFile, facts: Facts, layout: Layout, config: Config, is_for_a_run: bool
) -> tuple[bool | None, list[str]]:
    """Whether it is distilled, or None if its configs say, and any note for the user."""
    if config.distilled is not None or not facts.siblings or (config.components_from and layout.distilled):
        return config.distilled, []
    found = find_distilled(file, facts.siblings, config)
    # Siblings that share their configs make the same pipeline.
    if not (found or is_for_a_run or layout.distilled):
        return None, []
    if not (found or config.components_from):
        raise question(file, facts.title)
    answer, why = found or (False, "like components_from")
    kind = "distilled" if answer else "not distilled"
    return answer, [f"{file.file_name} is read as {kind}, {why}. If that is wrong, set distilled={not answer}."]


def _take_encoder(family: Family, location: str) -> None:
    """The file's tensors tell which encoder it is."""
    if not is_single_file(location):
        if not (is_remote(location) or exists(location)):
            raise Error(f"There is nothing at {location}, which text_encoder names. {remedy_for(location)}")
        remedy = "End a file's name with .safetensors or .gguf, or give a whole model as components_from."
        raise Error(f"text_encoder takes single files, and {location} is none. {remedy}")
    file, source, kinds = SingleFile(location, kind="encoder"), family.source, []
    for encoder in (each for each in family.text_encoders if not each.reads):
        model, part = family.skeleton(name := encoder.name), FilePart(("",), encoder.file_key)
        if file.holds(part, source.config(name), shapes_of(model)):
            if name in source.in_files and source.in_files[name][0] is not source.file:
                raise Error(f"text_encoder names two files of the {name}. Leave {file.file_name} or the other out.")
            source.in_files[name] = file, part
            return
        kinds.append(f"{type(model).__name__} ({model.num_parameters():,} weights)")
    raise Error(
        f"text_encoder names {file.name}, which is not {family.title}'s {' or '.join(kinds)}. "
        "Give that encoder's file, or leave text_encoder out to download it."
    )


def _take_layers(source: ModelSource, file: SingleFile, layout: Layout) -> None:
    """The file says which layers there are, where the configs of `components_from` differ."""
    entries = {component: file.depths(part) for component, part in layout.parts.items()}
    entries[next(iter(entries))] |= dict.fromkeys(layout.switches, True)
    for component, values in entries.items():
        for entry, value in values.items():
            if value != (usual := source.config(component).get(entry)):
                source.overrides.setdefault(component, {})[entry] = value
                source.notes.append(f"The {component} of {file.file_name} has {value} for {entry}, not {usual}.")
