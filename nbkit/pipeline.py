"""Stock pipelines for inference, loaded under the same plan as training."""

import os
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NoReturn

import torch

from nbkit.adapters.in_peft import add_peft_adapters, set_strengths
from nbkit.adapters.lora_file import Change, LoraFile, files_with_strengths, read_lora
from nbkit.adapters.matching import match_layers, match_vectors, refuse_file
from nbkit.adapters.tokens import embedding_key
from nbkit.config import Config
from nbkit.errors import Error, some_of
from nbkit.events import say, warning
from nbkit.export.existing import index_in
from nbkit.families.base import Family
from nbkit.families.opening import open_model
from nbkit.loading.components import load_tokenizer
from nbkit.loading.room import require_room
from nbkit.loading.streaming import StreamedEncoder
from nbkit.loading.weights import load_weights
from nbkit.memory.estimate import Estimator
from nbkit.memory.planner import Planner
from nbkit.model import MemoryPlan, apply_fp32_blocks, tile_side, unload_models
from nbkit.objectives import OBJECTIVES, objective_of
from nbkit.runtime import require_supported_gpu
from nbkit.storage.pins import pinned, pins_of
from nbkit.workarounds import ignore_outdated_torchao, mark_as_adapted, pool_at_end_token, wrap_method

Location = str | os.PathLike[str]


def load_pipeline(
    model: Location | Config, lora: Location | Sequence[Location] | None = None, strength: float | Sequence[float] = 1.0
) -> Any:
    """A stock diffusers pipeline whose dtypes agree on this machine, with the adapter files in `lora` if given.

    `strength` is one number for all of the files, or one for each.
    A Config as `model` also brings its VAE, revision, `base_weights` and other settings of the base model.
    Weights that would not fit are quantized, and a large text encoder is then read a block at a time.
    An export's new tokens are loaded with it, an LCM-LoRA gets its scheduler, and blocks that overflowed in its
    training run in fp32.
    A trainer in the same process gives up its base model to make room, and reloads it when next used.
    """
    if not isinstance(model, str | os.PathLike | Config):
        raise Error(f"load_pipeline takes a model's name, its path or a Config, not a {type(model).__name__}.")
    paths, strengths = files_with_strengths([] if lora is None else lora, strength)
    files = [*map(_read, paths)]
    require_supported_gpu()
    config = model if isinstance(model, Config) else Config(model=model, data="none", output="none")
    with pinned(pins_of(model) if isinstance(model, Config) else {}):
        family = open_model(config, is_for_a_run=False)
    say(*family.source.notes)
    memory = _memory_plan(family, config)
    plan = family.plan("auto").quantized(family.denoiser, memory.base_weights, memory.reason)
    if len(with_tokens := [file for file in files if file.tokens]) > 1:
        raise Error(
            f"{with_tokens[0].path} and {with_tokens[1].path} both bring a new token called <s0>, which can have only "
            "one meaning. Load one of them at a time."
        )
    matches = [_changes(file, family, memory.streamed) for file in files]
    require_room(family.source.missing({name: plan.components[name].is_half for name in family.weighted_components}))
    unload_models()
    components = {}
    for name in family.weighted_components:
        where = family.source, name, plan, family.blocks_in(name)
        components[name] = StreamedEncoder(*where).model if name in memory.streamed else load_weights(*where)
    plan.arithmetic.prepare_attention(components[family.denoiser])
    if memory.is_tiled:
        family.enable_tiling(components["vae"], tile_side(family.defaults().resolution))
    for encoder in family.text_encoders:
        components[encoder.tokenizer] = load_tokenizer(family.source, encoder.tokenizer)
    # A file's word is taken only for a scheduler that some objective trains for.
    schedulers = (kind.scheduler for kind in OBJECTIVES for file in files if file.scheduler == kind.scheduler)
    pipeline = family.pipeline(components, next(filter(None, schedulers), None))
    converted = {name for name, choice in plan.components.items() if not choice.has_stock_layers}
    _guard(pipeline, converted.union(memory.streamed))
    ignore_outdated_torchao()
    # Before any is added, because a file may give a new value, which counts from the base model's.
    vectors = [match_vectors(file, family, components) for file in files]
    adapters: dict[str, float] = {}
    for number, (file, factor) in enumerate(zip(files, strengths, strict=True)):
        (changes, layers_left), (offsets, others_left) = matches[number], vectors[number]
        _add_offsets(components, offsets, factor)
        adapters |= dict.fromkeys(add_peft_adapters(components, f"default_{number}", changes), factor)
        if left_out := [*layers_left, *others_left, *_add_tokens(pipeline, file, family)]:
            say(warning(f"these parts of {file.path.name} are not loaded into this model: {some_of(left_out)}."))
    adapted = [name for name in family.weighted_components if getattr(components[name], "peft_config", None)]
    for component in adapted:
        set_strengths(components[component], adapters)
    mark_as_adapted(pipeline, adapted)
    apply_fp32_blocks([block for file in files for block in file.fp32_blocks], components, family, plan)
    return pipeline


def _read(path: Path) -> LoraFile:
    if index_in(path):
        raise Error(f"{path} is a whole fine-tuned model, and no LoRA. Give it as the model, without lora.")
    if path.stem.endswith("_emb") and path.with_stem(path.stem[:-4]).is_file():
        raise Error(f"{path} holds only new tokens. Give the file beside it, without _emb, which loads both.")
    if not path.exists():
        raise Error(f"There is no .safetensors file at {path}. Give the path that trainer.export() returned.")
    if (file := read_lora(path)).tokens and not file.embeddings:
        raise Error(
            f"{path} was trained with new tokens. Keep its _emb.safetensors file beside it, or for a kohya export its "
            "folder of embeddings."
        )
    return file


def _changes(file: LoraFile, family: Family, streamed: Collection[str]) -> tuple[dict[str, Change], list[str]]:
    """Also returns the layers that are left out. A streamed encoder's are made anew for each call."""
    changes, unmatched = match_layers(file, family)
    if not changes:
        has = f", and has tensors such as {some_of(file.others, most=2)}" if file.others else ""
        refuse_file(file, family, f"it changes none of the model's layers as a LoRA, DoRA, LoKr or LoHa{has}")
    kept = {name: change for name, change in changes.items() if name.partition(".")[0] not in streamed}
    return kept, [*unmatched, *(name for name in changes if name not in kept)]


def _add_offsets(components: Mapping[str, Any], offsets: Mapping[str, torch.Tensor], strength: float) -> None:
    for name, offset in offsets.items():
        component, _, key = name.partition(".")
        path, _, attribute = key.rpartition(".")
        parameter = getattr(components[component].get_submodule(path), attribute)
        # Not in place, because on a CPU the tensor may be a mapping of the model's file.
        parameter.data = (parameter + strength * offset.to(parameter.device)).to(parameter.dtype)


def _add_tokens(pipeline: Any, file: LoraFile, family: Family) -> list[str]:
    """Returns the keys of the file's embeddings that no encoder takes."""
    rows = dict(file.embeddings)
    for encoder in family.text_encoders:
        if encoder.target_layers and file.tokens and (key := embedding_key(encoder.name)) in rows:
            model, tokenizer = getattr(pipeline, encoder.name), getattr(pipeline, encoder.tokenizer)
            if rows[key].shape == (len(file.tokens), model.get_input_embeddings().embedding_dim):
                pipeline.load_textual_inversion(rows.pop(key), file.tokens, tokenizer=tokenizer, text_encoder=model)
                pool_at_end_token(model, tokenizer)
    return [f"the new tokens for {key}" for key in rows]


def _memory_plan(family: Family, given: Config) -> MemoryPlan:
    config = Config(model=given.model, data="none", output="none", base_weights=given.base_weights, rank=1)
    config = config.replace(training_adapter="none")
    estimator = Estimator(config, objective_of(config).hyperparameters(family), family, family.plan("auto"))
    memory = Planner(estimator).choose_for_sampling()
    if memory.base_weights != "full":
        say(f"The {family.denoiser} is stored in {memory.base_weights}: {memory.reason}.")
    for name in memory.streamed:
        say(f"The {name} does not fit beside it, so each call reads that from its file.")
    return memory


def _guard(pipeline: Any, converted: Collection[str]) -> None:
    """These components' weights are copies that are made on demand. Fusing would change a copy, and drop the LoRA."""

    def refuse(what: str, *_: object, **__: object) -> NoReturn:
        raise Error(f"{what}, because this pipeline's weights are quantized or scaled. Use it as it is.")

    def move(stock: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if any(isinstance(each, torch.dtype) for each in (*args, *kwargs.values())):
            refuse("Its dtype cannot be changed")
        return stock(*args, **kwargs)

    if converted:
        wrap_method(pipeline, "to", move)
        for model in (pipeline, *(getattr(pipeline, name) for name in converted)):
            for name, what in {"fuse_lora": "A LoRA cannot be fused", "save_pretrained": "It cannot be saved"}.items():
                if hasattr(model, name):
                    wrap_method(model, name, partial(refuse, what))
