"""Make one of the laboratory's models from nothing: `python -m benchmarks.quality.pretrain unet`, or `flow`.

Only the denoiser learns. Its text encoder is frozen, as real ones are, and keeps random weights that tell words apart.
Its VAE is set by formula, so that every fault in a picture is the denoiser's.
"""

import argparse
from collections import defaultdict
from collections.abc import Callable, Iterable
from pathlib import Path
from random import Random
from typing import Any

import diffusers
import numpy as np
import torch
import transformers
from tokenizers.pre_tokenizers import ByteLevel
from torch.nn.attention import SDPBackend, sdpa_kernel
from tqdm import trange

import nbkit
from benchmarks.quality import world
from benchmarks.quality.models import FOLDER, POSITIONS, TextReader, family_of

TEXT_WIDTH, PICTURES, BATCH_SIZE, RATE = 48, 60_000, 64, 5e-3
# They put the choice of a toy's parts at the noise levels where each stock sampler takes most of its steps.
LATENT_SCALES = {"unet": 1.6, "flow": 3.0}


def averaging_vae(kind: Any, **options: Any) -> Any:
    """Its latents are the cells' mean colours.

    Its channels hold the colours, their negatives, and two large constants. Those fix what a group norm divides by,
    and silu(x) - silu(-x) is x, so the whole network is linear.
    """
    blocks = {"down_block_types": ("DownEncoderBlock2D",) * 3, "up_block_types": ("UpDecoderBlock2D",) * 3}
    plain = {"mid_block_add_attention": False, "use_quant_conv": False, "use_post_quant_conv": False}
    sizes = {"block_out_channels": (8, 8, 8), "layers_per_block": 1, "norm_num_groups": 1, "latent_channels": 3}
    vae, large = kind(sample_size=world.SIZE, **blocks, **plain, **sizes, **options).requires_grad_(False), 128.0
    signs = torch.cat([torch.eye(3), -torch.eye(3)])
    for parameter in vae.parameters():
        parameter.zero_()
    for half in (vae.encoder, vae.decoder):
        half.conv_in.weight[:6, :, 1, 1] = signs
        half.conv_in.bias[6:] = torch.tensor([large, -large])
        half.conv_norm_out.weight[:6] = large / 2
        half.conv_out.weight[:3, :6, 1, 1] = signs.T
    for down, up in zip(vae.encoder.down_blocks[:2], vae.decoder.up_blocks[:2], strict=True):
        down.downsamplers[0].conv.weight[:, :, :2, :2] = torch.eye(8)[:, :, None, None] / 4
        up.upsamplers[0].conv.weight[:, :, 1, 1] = torch.eye(8)
    vae.encoder.conv_out.bias[3:] = -20  # the log of the variance
    return vae


def _vocabulary(letters: Iterable[str], merges: Iterable[tuple[str, str]], *special: str) -> dict[str, Any]:
    merges = list(dict.fromkeys(merges))
    tokens = [*letters, *map("".join, merges), *special]
    return {"vocab": {token: number for number, token in enumerate(tokens)}, "merges": merges}


def untrained_unet() -> Any:
    """Like SDXL's, it has attention only below the first level."""
    letters = sorted(ByteLevel.alphabet())
    # Each word grows from its end, so that no word's merges split another.
    merges = [(word[at - 1], f"{word[at:]}</w>") for word in world.WORDS for at in range(len(word) - 1, 0, -1)]
    vocabulary = _vocabulary(
        [*letters, *(f"{each}</w>" for each in letters)], merges, "<|startoftext|>", "<|endoftext|>"
    )
    tokenizer = transformers.CLIPTokenizer(**vocabulary, model_max_length=POSITIONS)
    sizes = {"hidden_size": TEXT_WIDTH, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4}
    ends = {"bos_token_id": tokenizer.bos_token_id, "eos_token_id": tokenizer.eos_token_id}
    config = transformers.CLIPTextConfig(vocab_size=len(tokenizer), max_position_embeddings=POSITIONS, **sizes, **ends)
    encoder = transformers.CLIPTextModel(config)
    torch.nn.init.normal_(encoder.get_input_embeddings().weight, std=0.5)
    unet = diffusers.UNet2DConditionModel(
        sample_size=world.SIZE // world.CELL,
        in_channels=3,
        out_channels=3,
        down_block_types=("DownBlock2D", "CrossAttnDownBlock2D"),
        up_block_types=("CrossAttnUpBlock2D", "UpBlock2D"),
        block_out_channels=(32, 64),
        layers_per_block=1,
        norm_num_groups=8,
        attention_head_dim=4,
        cross_attention_dim=TEXT_WIDTH,
    )
    scheduler = diffusers.DDIMScheduler(
        beta_start=0.00085,
        beta_end=0.012,
        beta_schedule="scaled_linear",
        steps_offset=1,
        clip_sample=False,
        prediction_type="v_prediction",
        timestep_spacing="trailing",
    )
    vae = averaging_vae(diffusers.AutoencoderKL, scaling_factor=LATENT_SCALES["unet"])
    return diffusers.StableDiffusionPipeline(vae, encoder, tokenizer, unet, scheduler, None, None, None, False)


def untrained_flow() -> Any:
    merges = [(f"Ġ{word[:at]}", word[at]) for word in world.WORDS for at in range(len(word))]
    tokenizer = transformers.Qwen2Tokenizer(**_vocabulary(sorted(ByteLevel.alphabet()), merges, "<|endoftext|>"))
    tokenizer.add_tokens(["<|im_start|>", "<|im_end|>"], special_tokens=True)
    tokenizer.chat_template = "<|im_start|>{{ ' ' if messages[0].content }}{{ messages[0].content }}<|im_end|>"
    # The stock pipeline reads the 27th layer.
    sizes = {"hidden_size": TEXT_WIDTH, "intermediate_size": 8, "head_dim": 8, "num_hidden_layers": 28}
    heads = {"num_attention_heads": 1, "num_key_value_heads": 1}
    config = transformers.Qwen3Config(
        vocab_size=len(tokenizer), initializer_range=0.07, tie_word_embeddings=True, **sizes, **heads
    )
    encoder = transformers.Qwen3ForCausalLM(config)
    torch.nn.init.normal_(encoder.get_input_embeddings().weight)
    transformer = diffusers.Flux2Transformer2DModel(
        in_channels=12,
        num_layers=2,
        num_single_layers=2,
        attention_head_dim=24,
        num_attention_heads=4,
        axes_dims_rope=(2, 10, 10, 2),
        rope_theta=10,
        mlp_ratio=2.0,
        timestep_guidance_channels=64,
        joint_attention_dim=3 * TEXT_WIDTH,
        guidance_embeds=False,
    )
    vae = averaging_vae(diffusers.AutoencoderKLFlux2)
    vae.bn.running_var.fill_(LATENT_SCALES["flow"] ** -2)
    scheduler = diffusers.FlowMatchEulerDiscreteScheduler(shift=3.0, use_dynamic_shifting=True)
    return diffusers.Flux2KleinPipeline(scheduler, vae, encoder, tokenizer, transformer, False)


def training_set(reader: TextReader, random: Random) -> tuple[torch.Tensor, torch.Tensor]:
    """The cells of pictures, and their captions' embeddings."""
    described = ((scene, world.describe(scene, random)) for scene in (world.any_scene(random) for _ in range(PICTURES)))
    scenes, captions = zip(*(pair for pair in described if len(pair[1].split()) <= POSITIONS - 2), strict=True)
    cells = torch.tensor(np.stack([world.draw(scene).reduce(world.CELL) for scene in scenes])).permute(0, 3, 1, 2)
    texts = [reader.embed(captions[first : first + 500]) for first in range(0, len(captions), 500)]
    return cells / 127.5 - 1, torch.cat(texts)


def orthogonalized(matrices: torch.Tensor) -> torch.Tensor:
    """Muon's Newton-Schulz iteration (Jordan et al., 2024). torch's own takes one matrix at a time, and is slow."""
    if matrices.shape[1] > matrices.shape[2]:
        return orthogonalized(matrices.mT).mT
    matrices = (matrices / (matrices.norm(dim=(1, 2), keepdim=True) + 1e-7)).bfloat16()
    for _ in range(5):
        gram = matrices @ matrices.mT
        matrices = 3.4445 * matrices + (2.0315 * gram @ gram - 4.775 * gram) @ matrices
    return matrices


def fit(denoiser: Any, loss_of_batch: Callable[[], torch.Tensor], steps: int) -> None:
    """With Muon for the weight matrices, which takes fewer steps than AdamW."""
    by_shape: dict[torch.Size, list[torch.Tensor]] = defaultdict(list)
    others = []
    for each in denoiser.parameters():
        (by_shape[each.shape] if each.ndim > 1 and min(each.shape[:2]) > 12 else others).append(each)
    momenta = {shape: torch.zeros(len(weights), *shape).flatten(2) for shape, weights in by_shape.items()}
    adam = torch.optim.AdamW(others, betas=(0.9, 0.99), weight_decay=0, fused=True)
    for step in (bar := trange(steps, mininterval=10)):
        loss = loss_of_batch()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(denoiser.parameters(), 1.0)
        adam.param_groups[0]["lr"] = rate = RATE * min((step + 1) / 50, 1, 1.5 * (1 - step / steps))
        adam.step()
        for shape, weights in by_shape.items():
            gradients = torch.stack([0 * each.data if each.grad is None else each.grad for each in weights]).flatten(2)
            updates = orthogonalized(gradients.lerp(momenta[shape].lerp_(gradients, 0.1), 0.9))
            for weight, update in zip(weights, updates, strict=True):
                # As large as one of AdamW.
                weight.data.mul_(1 - 0.05 * rate).sub_(
                    update.reshape(shape), alpha=0.2 * rate * max(update.shape) ** 0.5
                )
        denoiser.zero_grad()
        bar.set_postfix(loss=loss.item(), refresh=False)


def pretrain(name: str, folder: Path, steps: int) -> None:
    torch.manual_seed(0)
    torch.set_flush_denormal(True)
    pipeline = {"unet": untrained_unet, "flow": untrained_flow}[name]()
    pipeline.text_encoder.half()
    pipeline.save_pretrained(folder)
    family = family_of(folder)
    cells, texts = training_set(TextReader(family), Random(0))
    latents = LATENT_SCALES[name] * cells
    config = nbkit.Config(model=folder, data="none", output="none", timestep_weighting="uniform", timestep_shift=1)
    schedule, denoiser = family.noise_schedule(config, torch.device("cpu")), getattr(pipeline, family.denoiser)

    def loss_of_batch() -> torch.Tensor:
        chosen = torch.randint(len(latents), (BATCH_SIZE,))
        # The caption matters only while little of the picture shows, so favour the noisy end.
        noisiness = ((torch.arange(BATCH_SIZE) + torch.rand(BATCH_SIZE)) / BATCH_SIZE) ** 0.6
        quantiles = 1 - noisiness if family.facts.is_flow else noisiness
        noised = schedule.add_noise(latents[chosen], torch.randn_like(latents[chosen]), quantiles)
        # For so few tokens, plain attention is several times faster than the CPU's own kernel.
        with torch.autocast("cpu", torch.bfloat16), sdpa_kernel(SDPBackend.MATH):
            output = family.predict(denoiser, noised.latents, noised.timesteps, {"prompt_embeds": texts[chosen]}, {})
        return (output.float() - noised.target).square().mean()

    fit(denoiser, loss_of_batch, steps)
    denoiser.half().save_pretrained(folder / family.denoiser)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", choices=["unet", "flow"])
    parser.add_argument("--steps", type=int, default=12_000)
    parser.add_argument("--folder", type=Path, default=FOLDER)
    arguments = parser.parse_args()
    pretrain(arguments.model, arguments.folder / arguments.model, arguments.steps)
