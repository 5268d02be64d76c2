"""What a model family declares: its components, latent space and blocks, and how to encode, predict and sample."""

import inspect
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property, partial
from typing import Any, ClassVar, NoReturn

import diffusers
import torch
from PIL import Image
from torch.nn.functional import pixel_shuffle, pixel_unshuffle

from nbkit.config import Config
from nbkit.config.hyperparameters import Hyperparameters, started_defaults
from nbkit.errors import Error
from nbkit.families import known_model, titles
from nbkit.families.facts import Facts
from nbkit.families.schedules import Diffusion, FlowMatching, NoiseSchedule
from nbkit.families.text import Prompt, TextEncoder
from nbkit.loading.components import (
    component_class,
    load_scheduler,
    load_skeleton,
    load_tokenizer,
    pipeline_class,
)
from nbkit.loading.layouts import DENOISER_PREFIXES, ComponentConfig, FileKey, FilePart, Layout
from nbkit.loading.newer_diffusers import borrow, can_borrow
from nbkit.loading.single_file import SingleFile
from nbkit.loading.source import ModelSource, is_nf4
from nbkit.numerics.precision import Plan, make_plan
from nbkit.numerics.quantization import quantizable_layers
from nbkit.runtime import Machine, too_old
from nbkit.storage.checksummed import Tensors


@dataclass(frozen=True)
class LatentSpace:
    channels: int
    # Pixels along each side of one latent.
    scale: int
    # Pillow's, of the pictures that the VAE takes.
    mode: str = "RGB"


class Family(ABC):
    """One subclass per architecture. An instance knows one model's configs, and none of its weights."""

    # Whether its pipeline is a modular one, which has an index of another name and is loaded in two steps.
    is_modular: ClassVar[bool] = False
    # Classes that model_index.json names, to be taken in place of any of that name in diffusers or transformers.
    classes: ClassVar[tuple[type, ...]] = ()
    # For a model whose files have no scheduler.
    scheduler_config: ClassVar[Mapping[str, Any]] = {}
    # The denoiser's name in model_index.json. Activation checkpointing needs it to have diffusers'
    # `enable_gradient_checkpointing`, and to call its blocks through `_gradient_checkpointing_func`.
    denoiser: ClassVar[str] = "transformer"
    # One that learns needs a name that starts with "text_encoder". New tokens are exported only for the first two.
    text_encoders: ClassVar[tuple[TextEncoder, ...]]
    # The denoiser's attributes that hold its blocks. Only the linear layers within them are quantized.
    block_lists: ClassVar[tuple[str, ...]]
    # The layers that `adapt_convolutions` adds, and those that a goal may add.
    convolutions: ClassVar[tuple[str, ...]] = ()
    feed_forward: ClassVar[tuple[str, ...]] = ()
    # Latents along each side of one input position of the denoiser.
    patch: ClassVar[int] = 1
    # Whether the denoiser's `in_channels` counts a whole patch, which its caller then makes.
    packs_patches: ClassVar[bool] = True
    # Whether its activations can pass fp16's limit. If so, its denoiser and encoders use scaled fp16.
    overflows_fp16: ClassVar[bool] = True
    # The linear layers that then stay in fp32. Their weights take twice the memory.
    fp32_layers: ClassVar[re.Pattern[str] | None] = None
    # By the names of the denoiser's blocks' classes: the same blocks as fused passes. See `sublayers.py`.
    fused_blocks: ClassVar[Mapping[str, Callable[..., Any]]] = {}
    # Whether the denoiser takes several of the first encoder's windows.
    reads_long_captions: ClassVar[bool] = False
    # By their values of the setting `sampler`: diffusers' scheduler, and its options.
    samplers: ClassVar[Mapping[str, tuple[str, dict[str, Any]]]] = {}
    # The pipeline's `guidance_scale` that turns classifier-free guidance off.
    unguided: ClassVar[float] = 1.0
    # What sd-scripts' metadata calls the model.
    kohya_version: ClassVar[str | None] = None
    # Whether a LoRA's kohya export has `lora_A`, `lora_B` and no alpha, without which diffusers would not take it.
    exports_pefts_spelling: ClassVar[bool] = False
    # For the advice that follows a kohya export.
    runs_in_forge: ClassVar[bool] = False
    runs_in_a1111: ClassVar[bool] = False
    new_tokens_caveat: ClassVar[str | None] = None
    # For that which follows a fine-tune's diffusers export.
    pipeline_caveat: ClassVar[str | None] = None

    def __init__(self, facts: Facts, source: ModelSource, config: Config) -> None:
        self.facts, self.title, self.source = facts, facts.title, source
        self.install(facts)
        source.classes = {kind.__name__: kind for kind in self.own_classes()}
        if self.scheduler_config and not source.index.get("scheduler"):
            source.supply("scheduler", self.scheduler_config)
        self.known = known_model(source.hub_id) or known_model(source.layout.original if source.layout else None)
        if self.known and self.known.terms:
            source.notes.append(f"{self.known.title}: {self.known.terms}")
        self.read_prediction_settings(config)
        self.weighted_components = (self.denoiser, "vae", *(encoder.name for encoder in self.text_encoders))
        tokenizers = [encoder.tokenizer for encoder in self.text_encoders]
        for component in (*self.weighted_components, *tokenizers, "scheduler"):
            component_class(source, component)
        for component in self.weighted_components:
            settings = source.config(component).get("quantization_config")
            if settings and not is_nf4(settings):
                self.refuse(f"its {component} is quantized, and not to bitsandbytes' NF4")
        self.denoiser_config = source.config(self.denoiser)
        self.latents = self.latent_space(source.config("vae"))
        if self.denoiser_config["in_channels"] != self.latents.channels * (self.patch**2 if self.packs_patches else 1):
            self.refuse("it takes an image or a mask beside the prompt")
        # Pipelines ask for a multiple of 8 even where the VAE would take less.
        self.size_multiple = max(8, self.latents.scale * self.patch)
        # The formats of a component's files, if they are quantized.
        self.quantization_in_files: Callable[[str], str | None] = cache(self._quantization_in_files)
        # A component's layers and shapes, and a tokenizer. They are shared, so do not change them.
        self.skeleton: Callable[[str], Any] = cache(partial(load_skeleton, source))
        self.tokenizer: Callable[[str], Any] = cache(partial(load_tokenizer, source))

    # Every family defines these.

    @abstractmethod
    def encode_text(self, name: str, encoder: Any, ids: Any, prompts: Sequence[Prompt]) -> Tensors:
        """One encoder's outputs, by the pipeline's argument names. Encoders' outputs of one name are concatenated.

        `ids` is what its `token_ids` gave, together with the outputs of any encoder that it `reads`.
        """

    @abstractmethod
    def prompt_shapes(self, windows: int) -> dict[str, tuple[int, ...]]:
        """The shapes of those concatenated outputs, for one prompt."""

    @abstractmethod
    def predict(
        self, denoiser: Any, noisy: torch.Tensor, timesteps: torch.Tensor, prompt: Tensors, extras: Tensors
    ) -> torch.Tensor:
        """The denoiser's output, in the shape of `noisy`.

        `extras` has `framing`, a row of (original height, original width, top, left, height, width) for each
        image, `guidance`, and for an edit the latents of its `references`, as (batch, count, channels, height, width).
        A family takes what it is conditioned on.
        The memory forecast calls this with tensors that have no values, so it must not branch on them.
        """

    # A family whose VAE is not an AutoencoderKL overrides these. Any VAE needs a `decoder` module.

    def latent_space(self, vae_config: ComponentConfig) -> LatentSpace:
        return LatentSpace(vae_config.get("latent_channels", 4), 2 ** (len(vae_config["block_out_channels"]) - 1))

    def encode_image(self, vae: Any, pixels: torch.Tensor) -> Tensors:
        """The distribution of an image's latents, on the scale that the denoiser expects."""
        posterior, config = vae.encode(pixels).latent_dist, vae.config
        shift, scale = config.get("shift_factor") or 0.0, config.scaling_factor
        if config.get("latents_mean") and config.get("latents_std"):
            shift = pixels.new_tensor(config.latents_mean).view(-1, 1, 1)
            scale = scale / pixels.new_tensor(config.latents_std).view(-1, 1, 1)
        return {"mean": (posterior.mean - shift) * scale, "std": posterior.std * scale}

    def decode_latents(self, vae: Any, latents: torch.Tensor) -> Any:
        """The VAE's call as the pipeline makes it. Only the memory forecast uses this."""
        return vae.decode(latents)

    def enable_tiling(self, vae: Any, side: int) -> None:
        # diffusers' own tiles are as large as the model's usual picture, and so would save nothing.
        vae.enable_tiling()
        vae.tile_sample_min_size, vae.tile_latent_min_size = side, side // self.latents.scale

    # A family overrides these to support more.

    def own_classes(self) -> tuple[type, ...]:
        """`classes`, if some can only be imported once the family is installed."""
        return self.classes

    def defaults(self) -> Hyperparameters:
        return replace(self.facts.defaults, **(self.facts.distilled_defaults if self.is_distilled else {}))

    def kept_defaults(self, config: Config, given: Mapping[str, Any], used: Mapping[str, Any]) -> dict[str, Any]:
        """Those of a started run, which may have begun before some were recorded."""
        return started_defaults(config, given, {**self.facts.earlier_defaults, **used}, self.is_distilled)

    def distillation_defaults(self) -> Hyperparameters | None:
        """For consistency distillation, if it can be distilled."""
        return None

    def read_prediction_settings(self, config: Config) -> None:
        if config.prediction_type or config.zero_terminal_snr:
            raise Error(f"prediction_type and zero_terminal_snr are for {_diffusions()}. Leave them out.")

    def skipped_layers(self, clip_skip: int | None) -> int:
        """The setting as the stock pipeline's `clip_skip`, which counts from the layer that the family uses."""
        if clip_skip not in (None, 1):
            raise Error(f"clip_skip is for {_diffusions()}, and this is {self.title}. Leave it out.")
        return 0

    def without_padding(self, embeddings: Tensors) -> Tensors:
        """An encoder's outputs for a batch, less the tokens that the denoiser can do without. They are on the host."""
        return embeddings

    def shapes_without_padding(self, windows: int) -> dict[str, tuple[int, ...]]:
        return self.prompt_shapes(windows)

    @property
    def is_distilled(self) -> bool:
        """Whether it samples in a few steps, and would lose that in plain training."""
        return self.source.index.get("is_distilled", False)

    def usual_training_adapter(self) -> str | None:
        """The LoRA that undoes its distillation, if a published one fits."""
        return self.fitting_training_adapter() if self.is_distilled else None

    def fitting_training_adapter(self) -> str | None:
        fits = self.facts.training_adapter_fits.items() <= self.denoiser_config.items()
        return self.facts.training_adapter if fits else None

    def timestep_shift(self, tokens: int) -> float | None:
        """The setting's default for an image of this many patches. None keeps the scheduler's own table."""
        return self.facts.timestep_shift

    def pipeline_inputs(self, embeddings: Tensors) -> dict[str, Any]:
        """The pipeline's arguments for one prompt's embeddings, and for any whose names start with `negative_`."""
        return embeddings

    def generate(self, pipeline: Any, on_step: Callable[[int, torch.Tensor], None], **arguments: Any) -> Image.Image:
        """Call the stock pipeline. `on_step` is given each step's number and latents.

        `arguments` are the prompt's, `width`, `height`, `num_inference_steps`, `guidance_scale` and `generator`.
        """

        def callback(_: Any, step: int, timestep: Any, tensors: Tensors) -> dict[str, Any]:
            on_step(step, tensors["latents"])
            return {}

        return pipeline(**arguments, callback_on_step_end=callback).images[0]

    def pipeline_options(self) -> dict[str, Any]:
        return {}

    def negative_prompt(self) -> str | None:
        """The text that the stock pipeline encodes for classifier-free guidance, if any."""
        return None

    @property
    def takes_negative_prompt(self) -> bool:
        return self.negative_prompt() is not None

    @classmethod
    def layout_of(cls, file: SingleFile) -> Layout | None:
        """The file's layout, if it is a checkpoint of this family."""
        return None

    @property
    def layout(self) -> Layout | None:
        """This model's layout as a single file, if it has one."""
        return None

    def kohya_key(self, component: str, layer: str) -> FileKey:
        """A layer's name in a kohya LoRA, before its dots become underscores."""
        for number, encoder in enumerate(self.text_encoders, start=1):
            if encoder.name == component:
                prefix = f"lora_te{number}" if len(self.text_encoders) > 1 else "lora_te"
                return FileKey(f"{prefix}.{encoder.layer_in_files(layer)}")
        if not self.layout:
            return FileKey(f"lora_unet.{layer}")
        file_key = self.layout.parts[component].key_of(f"{layer}.weight", self.denoiser_config)
        return replace(file_key, key=f"lora_unet.{file_key.key.removesuffix('.weight')}")

    def dotted_key(self, layer: str) -> FileKey | None:
        """The name that an export gives a layer of the denoiser in place of that one, if some tools need it."""
        return None

    def model_spec(self) -> dict[str, str]:
        """The entries of Stability's model spec that depend on the family, for an export's metadata."""
        return {"architecture": self.layout.spec_name if self.layout else self.title}

    def kohya_metadata(self) -> dict[str, object]:
        """The `ss_` entries of sd-scripts' metadata that depend on the family. None leaves one out."""
        return {"base_model_version": self.kohya_version, "network_module": self.facts.other_trainers.kohya.module}

    def folder_code(self, arguments: str) -> str:
        """For a model card: the diffusers code that makes `pipeline` from a repository."""
        return f"pipeline = diffusers.DiffusionPipeline.from_pretrained({arguments})"

    def single_file_code(self, location: str) -> str | None:
        """For a model card: any diffusers code that makes `pipeline` from a file. `location` is a literal."""
        if self.has_bare_files:
            return None
        return f"pipeline = diffusers.{self.facts.pipeline_name}.from_single_file({location})"

    def sample_code(self, arguments: dict[str, Any], ending: str = ".images[0]") -> str:
        """For a model card: the call of `pipeline` that makes `image`. The values of `arguments` are code."""
        lines = "".join(f"    {name}={value},\n" for name, value in arguments.items())
        return f"image = pipeline(\n{lines}){ending}"

    # The rest follows from the above.

    @classmethod
    def is_installed(cls, facts: Facts) -> bool:
        """Whether it can run beside this release of diffusers."""
        names = {*(kind.__name__ for kind in cls.classes), *dir(diffusers)}
        return facts.pipeline_name in names or (bool(facts.newer_classes) and can_borrow())

    @classmethod
    def install(cls, facts: Facts) -> None:
        if not cls.is_installed(facts):
            raise too_old("diffusers", facts.title)
        if facts.newer_classes and facts.pipeline_name not in dir(diffusers):
            borrow(facts.newer_classes, facts.title)

    @property
    def has_bare_files(self) -> bool:
        """Whether its single files come without the VAE and the text encoder."""
        return bool(self.layout and "vae" not in self.layout.parts)

    @cached_property
    def identity(self) -> str:
        """What a checkpoint records about its base model. It survives moving the model's folder."""
        return (self.source.hub_id or "").lower() or self.source.fingerprint(self.denoiser)

    def refuse(self, reason: str) -> NoReturn:
        raise Error(f"nbkit cannot use {self.source.name}: {reason}. Choose a standard {self.title} base model.")

    def parameter_count(self) -> int:
        return sum(self.skeleton(name).num_parameters() for name in self.weighted_components)

    def trained_encoders(self, config: Config) -> list[TextEncoder]:
        """The encoders that learn, or that get new tokens. The outputs of the others are cached."""
        if not (config.train_text_encoder or config.placeholders):
            return []
        if not (encoders := [encoder for encoder in self.text_encoders if encoder.target_layers]):
            raise Error(f"{self.title} has no text encoder that can learn. Drop train_text_encoder and placeholders.")
        return encoders

    def plan(self, precision: str, machine: Machine | None = None) -> Plan:
        encoders = [encoder.name for encoder in self.text_encoders]
        plan = make_plan(precision, self.denoiser, encoders, machine)
        # A large encoder stays as small as its files have it.
        for encoder in self.text_encoders:
            if encoder.block_lists and (kind := self.quantization_in_files(encoder.name)):
                plan = plan.quantized(encoder.name, kind, "as in its files")
        return plan.with_scaled_fp16([self.denoiser, *encoders], self.fp32_layers) if self.overflows_fp16 else plan

    def _quantization_in_files(self, component: str) -> str | None:
        """A denoiser that is only partly in fp8 counts as unquantized, so the rest is quantized only if need be."""
        if (kind := self.source.quantization(component)) != "fp8" or component != self.denoiser:
            return kind
        file, part = self.source.in_files[component]
        weights = {f"{name}.weight" for name in quantizable_layers(self.skeleton(component), self.block_lists)}
        return kind if file.quantized_bytes(part, self.denoiser_config, weights).keys() == weights else None

    def blocks_in(self, component: str) -> tuple[str, ...]:
        """The block lists of the denoiser or of an encoder."""
        lists = {encoder.name: encoder.block_lists for encoder in self.text_encoders}
        return self.block_lists if component == self.denoiser else lists.get(component, ())

    def plan_for(self, config: Config, machine: Machine | None = None) -> Plan:
        """A run's precision plan, before any quantization."""
        plan = self.plan(config.precision, machine)
        if not config.is_full_fine_tune:
            return plan
        return plan.with_fine_tuning([self.denoiser, *(encoder.name for encoder in self.trained_encoders(config))])

    def noise_schedule(self, config: Config, device: torch.device) -> NoiseSchedule:
        scheduler = self.source.config("scheduler")
        if not self.facts.is_flow:
            return Diffusion(scheduler, config, device)
        return FlowMatching(scheduler, config, device, lambda latents: self.timestep_shift(latents // self.patch**2))

    def embed(
        self, encoder: TextEncoder, tokenizer: Any, model: Any, prompts: Sequence[Prompt], read: Tensors | None = None
    ) -> Tensors:
        ids = encoder.token_ids(tokenizer, model, prompts)
        return self.encode_text(encoder.name, model, ids | read if read else ids, prompts)

    def pipeline(
        self, components: Mapping[str, Any], scheduler_name: str | None = None, sampler: str | None = None
    ) -> Any:
        """The stock pipeline around these components. Any that is left out stays empty."""
        stock = pipeline_class(self.source)
        parameters = inspect.signature(stock).parameters.values()
        empty = {parameter.name: None for parameter in parameters if parameter.default is parameter.empty}
        scheduler = load_scheduler(self.source)
        if scheduler_name or sampler:
            name, options = (scheduler_name, {}) if scheduler_name else self.samplers[str(sampler)]
            scheduler = getattr(diffusers, name).from_config(scheduler.config, **options)
        return stock(**{**empty, **components, "scheduler": scheduler}, **self.pipeline_options())


def transformer_layout(
    original: str, spec_name: str, key_of: Callable[[str, ComponentConfig], FileKey], depths: Mapping[str, str]
) -> Layout:
    """Of single files that hold a transformer alone."""
    return Layout(original, spec_name, {"transformer": FilePart(DENOISER_PREFIXES, key_of, depths)})


def _diffusions() -> str:
    return titles(lambda facts: not facts.is_flow)


def references_in(extras: Tensors, dtype: torch.dtype) -> tuple[torch.Tensor, ...]:
    """A batch's latents for each of its references."""
    return extras["references"].to(dtype).unbind(dim=1) if "references" in extras else ()


def to_tokens(latents: torch.Tensor) -> torch.Tensor:
    """A token for each patch of 2 x 2 latents, row by row."""
    return pixel_unshuffle(latents, 2).flatten(2).transpose(1, 2)


def to_latents(tokens: torch.Tensor, like: torch.Tensor) -> torch.Tensor:
    return pixel_shuffle(tokens.transpose(1, 2).unflatten(2, (like.shape[2] // 2, -1)), 2)


def patch_positions(latents: torch.Tensor) -> torch.Tensor:
    """Each token's row and column."""
    return torch.cartesian_prod(*(torch.arange(length // 2, device=latents.device) for length in latents.shape[2:]))
