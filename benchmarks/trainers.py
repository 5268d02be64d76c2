"""How nbkit and each of its peers are made to train the same LoRA. `peers.py` runs each in a process of its own."""

import json
import math
import runpy
import shutil
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file

ADAPTER = "pytorch_lora_weights.safetensors"  # diffusers' scripts take no other name
DTYPES = {"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}
SD, KLEIN, Z_IMAGE = "StableDiffusionPipeline", "Flux2KleinPipeline", "ZImagePipeline"
# By a model's pipeline, each peer's script within its checkout.
SCRIPTS = {
    SD: {"diffusers": "examples/dreambooth/train_dreambooth_lora.py", "sd-scripts": "train_network.py"},
    KLEIN: {
        "diffusers": "examples/dreambooth/train_dreambooth_lora_flux2_klein.py",
        "musubi-tuner": "src/musubi_tuner/flux_2_train_network.py",
    },
    Z_IMAGE: {
        "diffusers": "examples/dreambooth/train_dreambooth_lora_z_image.py",
        "musubi-tuner": "src/musubi_tuner/zimage_train_network.py",
    },
}


@dataclass
class Job:
    """What every side is asked to do. Each writes into the folder that it is started in."""

    model: str
    pipeline: str
    photos: str
    steps: int
    resolution: int
    precision: str
    compile: bool  # for nbkit alone

    def denoiser_config(self) -> dict[str, Any]:
        return json.loads(Path(self.model, "unet" if self.pipeline == SD else "transformer", "config.json").read_text())

    def layers(self) -> tuple[str, ...]:
        """The endings of the adapted layers' names, in diffusers."""
        if self.pipeline == KLEIN:
            # Without the double blocks' queries, keys and values, which are one layer in musubi-tuner and three here.
            # peft would take a plain "to_out" for a double block's list of that name.
            singles = range(self.denoiser_config()["num_single_layers"])
            outputs = (f"single_transformer_blocks.{number}.attn.to_out" for number in singles)
            return ("to_out.0", "to_add_out", "linear_in", "linear_out", "to_qkv_mlp_proj", *outputs)
        attention = ("to_q", "to_k", "to_v", "to_out.0")
        return attention if self.pipeline == SD else (*attention, "w1", "w2", "w3")


def command_line(script: Path, *words: str, **options: object) -> list[str]:
    return [str(script), *words, *(f"--{name}={value}" for name, value in options.items())]


def run_script(script: Path, *words: str, **options: object) -> None:
    sys.argv = command_line(script, *words, **options)
    runpy.run_path(str(script), run_name="__main__")


def common_options(job: Job) -> dict[str, object]:
    """Those that all peers spell alike."""
    precision = job.precision.replace("fp32", "no")
    # diffusers' newer scripts name their model card after the folder, so it cannot be ".".
    options = {"output_dir": Path.cwd(), "max_train_steps": job.steps, "mixed_precision": precision}
    return options | {"learning_rate": 1e-4, "seed": 0}


def kohya_options() -> dict[str, object]:
    """Those of sd-scripts and musubi-tuner. Without workers, all of a side's memory is in one process."""
    adapter = {"network_dim": 16, "network_alpha": 16, "output_name": Path(ADAPTER).stem}
    return adapter | {"optimizer_type": "AdamW", "max_data_loader_n_workers": 0}


def train_nbkit(job: Job, checkout: Path) -> None:
    import nbkit

    config = nbkit.Config(
        model=job.model, data=job.photos, output="run", prompt="sks", steps=job.steps, resolution=job.resolution,
        precision=job.precision, batch_size=1, rank=16, optimizer="adamw", sample_every=0, crop="center", held_out=0,
        target_layers=job.layers(), preservation=0, gradient_checkpointing=False, base_weights="full",
        compile=job.compile, allow_cpu=True,
    )  # fmt: skip
    trainer = nbkit.Trainer(config)
    for _ in range(job.steps):
        trainer.step()
    shutil.copyfile(trainer.export(), ADAPTER)


def train_bare(job: Job, checkout: Path) -> None:
    script, options = checkout / "benchmarks/bare_loop.py", {"resolution": job.resolution, "precision": job.precision}
    run_script(script, job.model, job.photos, ADAPTER, steps=job.steps, **options)


def train_diffusers(job: Job, checkout: Path) -> None:
    sys.path.insert(0, str(checkout / "src"))  # the script refuses any release older than itself
    sys.modules["torchao"] = None  # unused here, and peft adds no adapter beside the old one that Colab has
    # The script for SD 1.5 has none of these options.
    words = (
        [] if job.pipeline == SD else ["--cache_latents", "--lora_alpha=16", "--lora_layers", ",".join(job.layers())]
    )
    run_script(
        checkout / SCRIPTS[job.pipeline]["diffusers"], *words, "--center_crop", **common_options(job), rank=16,
        pretrained_model_name_or_path=job.model, instance_data_dir=job.photos, instance_prompt="sks",
        resolution=job.resolution, train_batch_size=1,
    )  # fmt: skip


def train_sd_scripts(job: Job, checkout: Path) -> None:
    sys.path.insert(0, str(checkout))
    from library import original_unet
    from networks.lora import LoRANetwork

    # By default it also adapts the feed-forward layers and the projections around each transformer.
    LoRANetwork.UNET_TARGET_REPLACE_MODULE = ["CrossAttention"]
    # Its UNet has SD 1.5's widths as constants. This changes nothing at full size, and lets a narrow model load.
    unet = job.denoiser_config()
    widths = original_unet.BLOCK_OUT_CHANNELS = tuple(unet["block_out_channels"])
    original_unet.TIMESTEP_INPUT_DIM, original_unet.TIME_EMBED_DIM = widths[0], 4 * widths[0]
    original_unet.NORM_GROUPS = original_unet.TRANSFORMER_NORM_NUM_GROUPS = unet["norm_num_groups"]
    # It would download the tokenizer, and it reads the repeats and the prompt from a folder's name.
    shutil.copytree(Path(job.model, "tokenizer"), "tokenizers/openai_clip-vit-large-patch14")
    shutil.copytree(job.photos, f"data/{job.steps}_sks")
    run_script(
        checkout / SCRIPTS[SD]["sd-scripts"], "--cache_latents", "--network_train_unet_only", "--sdpa",
        **common_options(job), **kohya_options(), pretrained_model_name_or_path=job.model,
        train_data_dir="data", tokenizer_cache_dir="tokenizers", network_module="networks.lora",
        resolution=job.resolution, train_batch_size=1,
    )  # fmt: skip


def train_musubi(job: Job, checkout: Path) -> None:
    """Its own loop and layers, on random weights and caches, because its loaders take only the published sizes."""
    sys.path.insert(0, str(checkout / "src"))
    from musubi_tuner import flux_2_train_network, zimage_train_network

    config, dtype = job.denoiser_config(), DTYPES[job.precision]
    if job.pipeline == KLEIN:
        script, trainer = flux_2_train_network, flux_2_train_network.Flux2NetworkTrainer
        skeleton, side = musubi_klein(config), job.resolution // 16
        write_musubi_cache(job, "f2k4b", (128, side, side), "ctx_vec", (512, config["joint_attention_dim"]))
        words = ["--network_module=networks.lora_flux_2", "--model_version=klein-base-4b"]
        words += ["--network_args", "exclude_patterns=['.*qkv']"]
    else:
        script, trainer = zimage_train_network, zimage_train_network.ZImageNetworkTrainer
        skeleton, side = musubi_z_image(config), job.resolution // 8
        # diffusers' model pads a short caption to 32 tokens.
        write_musubi_cache(job, "zi", (16, side, side), "varlen_llm_embed", (32, config["cap_feat_dim"]))
        # By default it leaves the refiners out, and so ends its backward pass before them.
        words = ["--network_module=networks.lora_zimage"]
        words += ["--network_args", "include_patterns=['.*_refiner.*(attention|feed_forward).*']"]
    # In this dtype, since it would keep klein's weights in bf16 even without mixed precision.
    trainer.load_transformer = lambda *_: with_random_weights(skeleton, dtype)
    sys.argv = command_line(
        checkout / SCRIPTS[job.pipeline]["musubi-tuner"], *words, "--sdpa", **common_options(job), **kohya_options(),
        dit="unread", dataset_config="dataset.toml", timestep_sampling="shift",
    )  # fmt: skip
    script.main()


def musubi_klein(config: dict[str, Any]) -> torch.nn.Module:
    from musubi_tuner.flux_2.flux2_models import Flux2, Klein4BParams

    heads = config["num_attention_heads"]
    sizes = Klein4BParams(
        context_in_dim=config["joint_attention_dim"], hidden_size=heads * config["attention_head_dim"], num_heads=heads,
        depth=config["num_layers"], depth_single_blocks=config["num_single_layers"], axes_dim=config["axes_dims_rope"],
    )  # fmt: skip
    with torch.device("meta"):
        return Flux2(sizes, "torch", False)


def musubi_z_image(config: dict[str, Any]) -> torch.nn.Module:
    from musubi_tuner.zimage import zimage_config, zimage_model

    for name in ("dim", "n_layers", "n_refiner_layers", "n_heads", "n_kv_heads", "cap_feat_dim"):
        setattr(zimage_config, f"DEFAULT_TRANSFORMER_{name.upper()}", config[name])
    zimage_config.ROPE_AXES_DIMS = config["axes_dims"]
    return zimage_model.create_model("torch", False, None, use_16bit_for_attention=True)  # its script's default


def with_random_weights(skeleton: torch.nn.Module, dtype: torch.dtype) -> torch.nn.Module:
    """Made in place, so that no second copy counts against the peer's memory."""
    weights = {name: torch.ones(empty.shape, dtype=dtype) for name, empty in skeleton.state_dict().items()}
    for weight in weights.values():
        if weight.ndim > 1:
            weight.uniform_(-1, 1).div_(math.sqrt(weight.shape[1]))
    skeleton.load_state_dict(weights, assign=True)
    return skeleton


def write_musubi_cache(
    job: Job, architecture: str, latents: tuple[int, ...], text_key: str, text: tuple[int, ...]
) -> None:
    """What its two caching scripts leave for one photo. It trains from these files alone, and reads them each step."""
    size, dtype = job.resolution, DTYPES[job.precision]
    suffix = str(dtype).removeprefix("torch.")
    Path("cache").mkdir()
    image = {f"latents_{latents[1]}x{latents[2]}_{suffix}": torch.randn(latents, dtype=dtype)}
    save_file(image, f"cache/photo_{size:04}x{size:04}_{architecture}.safetensors")
    save_file({f"{text_key}_{suffix}": torch.randn(text, dtype=dtype)}, f"cache/photo_{architecture}_te.safetensors")
    dataset = {"image_directory": job.photos, "cache_directory": "cache", "resolution": [size, size]}
    dataset |= {"batch_size": 1, "num_repeats": job.steps}
    lines = [f"{name} = {json.dumps(value)}" for name, value in dataset.items()]
    Path("dataset.toml").write_text("\n".join(["[[datasets]]", *lines]))


SIDES = {
    "nbkit": train_nbkit,
    "bare loop": train_bare,
    "diffusers": train_diffusers,
    "sd-scripts": train_sd_scripts,
    "musubi-tuner": train_musubi,
}
