"""A model of each family with the real classes, random weights and very narrow layers."""

import string
from pathlib import Path
from typing import Any

import diffusers
import torch
import transformers
from tokenizers.pre_tokenizers import ByteLevel

from nbkit.demo.tokenizer import small_tokenizer
from nbkit.loading.components import without_progress_bars

FAMILIES = ["sd1", "sd2", "sdxl", "flux-dev", "flux-schnell", "klein", "z-image", "anima", "krea"]
BETAS: dict[str, Any] = {"beta_start": 0.00085, "beta_end": 0.012, "beta_schedule": "scaled_linear", "steps_offset": 1}
CLIP_WIDTH, SECOND_WIDTH, QWEN_WIDTH = 16, 24, 8
_NEWEST_PIPELINES = {"anima": "AnimaModularPipeline", "krea": "Krea2Pipeline"}


def is_installed(family: str) -> bool:
    """Whether this release of diffusers has the family."""
    return all(name in dir(diffusers) for start, name in _NEWEST_PIPELINES.items() if family.startswith(start))


def build(family: str, folder: Path, seed: int = 0) -> Path:
    """Beside `FAMILIES`, there are "klein-distilled", "z-image-turbo" and "krea-turbo"."""
    torch.manual_seed(seed)
    makers = {"sdxl": _sdxl, "sd": _sd, "flux": _flux, "klein": _klein, "z-image": _z_image, "anima": _anima}
    pipeline = next((make for start, make in makers.items() if family.startswith(start)), _krea)(family)
    with without_progress_bars():
        pipeline.save_pretrained(str(folder))
    return folder


def _clip(width: int, model_class: Any = transformers.CLIPTextModel) -> tuple[Any, Any]:
    tokenizer = small_tokenizer(["photo", "toy"])
    config = transformers.CLIPTextConfig(
        vocab_size=len(tokenizer),
        hidden_size=width,
        projection_dim=width,
        intermediate_size=32,
        num_hidden_layers=2,
        num_attention_heads=2,
        bos_token_id=tokenizer.bos_token_id,
        eos_token_id=tokenizer.eos_token_id,
    )
    return model_class(config), tokenizer


def _t5() -> tuple[Any, Any]:
    pieces = ["<pad>", "</s>", "<unk>", "▁", *string.ascii_lowercase]
    tokenizer = transformers.T5Tokenizer(vocab=[(piece, -1.0) for piece in pieces], extra_ids=0, model_max_length=512)
    config = transformers.T5Config(
        vocab_size=len(pieces), d_model=SECOND_WIDTH, d_ff=32, d_kv=8, num_heads=1, num_layers=1
    )
    return transformers.T5EncoderModel(config), tokenizer


def _qwen(layers: int = 2) -> tuple[dict[str, Any], Any]:
    """A language model's config, and its tokenizer."""
    tokens = [*sorted(ByteLevel.alphabet()), "<|endoftext|>"]
    tokenizer = transformers.Qwen2Tokenizer(vocab={token: number for number, token in enumerate(tokens)}, merges=[])
    tokenizer.add_tokens(["<|im_start|>", "<|im_end|>"], special_tokens=True)
    tokenizer.chat_template = "<|im_start|>{{ messages[0].content }}<|im_end|>{{ '' if enable_thinking else '.' }}"
    sizes = {"hidden_size": QWEN_WIDTH, "intermediate_size": 8, "head_dim": 8, "num_hidden_layers": layers}
    heads = {"num_attention_heads": 1, "num_key_value_heads": 1}
    return {"vocab_size": len(tokenizer), "initializer_range": 0.2, **sizes, **heads}, tokenizer


def _qwen_image_vae() -> Any:
    sizes = {
        "base_dim": 4,
        "z_dim": 4,
        "dim_mult": [1, 2, 2],
        "num_res_blocks": 1,
        "temperal_downsample": [False, True],
    }
    return diffusers.AutoencoderKLQwenImage(**sizes, latents_mean=[0.1, -0.2, 0.3, 0], latents_std=[0.5, 2, 1.5, 1])


def _vae(kind: Any = diffusers.AutoencoderKL, **options: Any) -> Any:
    return kind(
        down_block_types=("DownEncoderBlock2D",) * 3,
        up_block_types=("UpDecoderBlock2D",) * 3,
        block_out_channels=(4, 8, 8),
        norm_num_groups=2,
        **options,
    )


def _unet(attention: str = "CrossAttn", **options: Any) -> Any:
    return diffusers.UNet2DConditionModel(
        sample_size=8,
        down_block_types=("DownBlock2D", f"{attention}DownBlock2D"),
        up_block_types=(f"{attention}UpBlock2D", "UpBlock2D"),
        block_out_channels=(8, 16),
        layers_per_block=1,
        norm_num_groups=4,
        attention_head_dim=2,
        **options,
    )


def _sd(family: str) -> Any:
    scheduler: Any
    if family == "sd1":
        scheduler = diffusers.PNDMScheduler(skip_prk_steps=True, **BETAS)
        # Most tests use this one. With attention in its middle block alone, they take a third less time.
        unet = _unet(attention="", cross_attention_dim=CLIP_WIDTH)
    else:
        scheduler = diffusers.DDIMScheduler(prediction_type="v_prediction", clip_sample=False, **BETAS)
        unet = _unet(cross_attention_dim=CLIP_WIDTH, use_linear_projection=True)
    return diffusers.StableDiffusionPipeline(_vae(), *_clip(CLIP_WIDTH), unet, scheduler, None, None, None, False)


def _sdxl(family: str) -> Any:
    first, tokenizer = _clip(CLIP_WIDTH)
    second, second_tokenizer = _clip(SECOND_WIDTH, transformers.CLIPTextModelWithProjection)
    unet = _unet(
        cross_attention_dim=CLIP_WIDTH + SECOND_WIDTH,
        use_linear_projection=True,
        addition_embed_type="text_time",
        addition_time_embed_dim=4,
        projection_class_embeddings_input_dim=SECOND_WIDTH + 6 * 4,
    )
    scheduler = diffusers.EulerDiscreteScheduler(timestep_spacing="leading", **BETAS)
    vae = _vae(scaling_factor=0.13025)
    return diffusers.StableDiffusionXLPipeline(vae, first, second, tokenizer, second_tokenizer, unet, scheduler)


def _flux(family: str) -> Any:
    dev = family == "flux-dev"
    transformer = diffusers.FluxTransformer2DModel(
        in_channels=16,
        num_layers=1,
        num_single_layers=1,
        attention_head_dim=16,
        num_attention_heads=1,
        axes_dims_rope=(4, 6, 6),
        joint_attention_dim=SECOND_WIDTH,
        pooled_projection_dim=CLIP_WIDTH,
        guidance_embeds=dev,
    )
    scheduler = diffusers.FlowMatchEulerDiscreteScheduler(shift=3.0 if dev else 1.0, use_dynamic_shifting=dev)
    vae = _vae(scaling_factor=0.3611, shift_factor=0.1159, use_quant_conv=False, use_post_quant_conv=False)
    return diffusers.FluxPipeline(scheduler, vae, *_clip(CLIP_WIDTH), *_t5(), transformer)


def _klein(family: str) -> Any:
    # The stock pipeline reads the 27th layer.
    config, tokenizer = _qwen(layers=28)
    encoder = transformers.Qwen3ForCausalLM(transformers.Qwen3Config(**config, tie_word_embeddings=True))
    transformer = diffusers.Flux2Transformer2DModel(
        in_channels=16,
        num_layers=1,
        num_single_layers=1,
        attention_head_dim=16,
        num_attention_heads=2,
        axes_dims_rope=(4, 4, 4, 4),
        joint_attention_dim=3 * QWEN_WIDTH,
        guidance_embeds=False,
    )
    vae = _vae(diffusers.AutoencoderKLFlux2, latent_channels=4)
    vae.bn.running_mean.normal_(std=0.2)
    vae.bn.running_var.uniform_(0.5, 2)
    scheduler = diffusers.FlowMatchEulerDiscreteScheduler(shift=3.0, use_dynamic_shifting=True)
    return diffusers.Flux2KleinPipeline(scheduler, vae, encoder, tokenizer, transformer, family == "klein-distilled")


def _z_image(family: str) -> Any:
    config, tokenizer = _qwen()
    encoder = transformers.Qwen3Model(transformers.Qwen3Config(**config))
    sizes = {"dim": 32, "n_layers": 1, "n_refiner_layers": 1, "n_heads": 2, "n_kv_heads": 2, "axes_dims": [4, 6, 6]}
    transformer = diffusers.ZImageTransformer2DModel(in_channels=4, cap_feat_dim=QWEN_WIDTH, **sizes)
    for token in (transformer.x_pad_token, transformer.cap_pad_token):
        torch.nn.init.normal_(token)
    scheduler = diffusers.FlowMatchEulerDiscreteScheduler(shift=3.0 if family == "z-image-turbo" else 6.0)
    vae = _vae(scaling_factor=0.3611, shift_factor=0.1159, use_quant_conv=False, use_post_quant_conv=False)
    return diffusers.ZImagePipeline(scheduler, vae, encoder, tokenizer, transformer)


def _anima(family: str) -> Any:
    (config, tokenizer), t5_tokenizer = _qwen(), _t5()[1]
    sizes = {"target_dim": 16, "model_dim": 16, "num_layers": 1, "num_attention_heads": 2}
    transformer = diffusers.CosmosTransformer3DModel(
        in_channels=4,
        out_channels=4,
        num_layers=1,
        attention_head_dim=16,
        num_attention_heads=2,
        text_embed_dim=16,
        adaln_lora_dim=8,
        extra_pos_embed_type=None,
    )
    (pipeline := diffusers.AnimaModularPipeline()).register_components(
        text_encoder=transformers.Qwen3Model(transformers.Qwen3Config(**config)),
        tokenizer=tokenizer,
        text_conditioner=diffusers.AnimaTextConditioner(QWEN_WIDTH, target_vocab_size=len(t5_tokenizer), **sizes),
        t5_tokenizer=t5_tokenizer,
        transformer=transformer,
        scheduler=diffusers.FlowMatchEulerDiscreteScheduler(shift=3.0),
        vae=_qwen_image_vae(),
    )
    return pipeline


def _krea(family: str) -> Any:
    text, tokenizer = _qwen(layers=3)
    text["rope_parameters"] = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 1, 1]}
    vision = {"depth": 1, "hidden_size": 8, "intermediate_size": 8, "num_heads": 1, "out_hidden_size": QWEN_WIDTH}
    vision |= {"patch_size": 2, "num_position_embeddings": 4}
    encoder = transformers.Qwen3VLModel(transformers.Qwen3VLConfig(text_config=text, vision_config=vision))
    transformer = diffusers.Krea2Transformer2DModel(
        in_channels=16,
        num_layers=1,
        attention_head_dim=16,
        num_attention_heads=2,
        num_key_value_heads=1,
        axes_dims_rope=(4, 6, 6),
        intermediate_size=64,
        text_hidden_dim=QWEN_WIDTH,
        num_text_layers=2,
        text_num_attention_heads=1,
        text_num_key_value_heads=1,
        text_intermediate_size=16,
        num_layerwise_text_blocks=1,
        num_refiner_text_blocks=1,
    )
    for name, parameter in transformer.named_parameters():
        if name.endswith("scale_shift_table"):
            torch.nn.init.normal_(parameter, std=0.5)
    scheduler = diffusers.FlowMatchEulerDiscreteScheduler(use_dynamic_shifting=True)
    parts = scheduler, _qwen_image_vae(), encoder, tokenizer, transformer
    return diffusers.Krea2Pipeline(*parts, text_encoder_select_layers=(1, 2), is_distilled=family == "krea-turbo")
