"""A model family that nbkit does not know, in one file: a Qwen encoder, a tiny autoencoder, and "stages" for blocks."""

import string

import diffusers
import torch
import transformers
from diffusers.configuration_utils import register_to_config
from diffusers.image_processor import VaeImageProcessor
from diffusers.loaders import PeftAdapterMixin
from diffusers.loaders.lora_base import LoraBaseMixin
from torch import nn

from nbkit.config.hyperparameters import Hyperparameters
from nbkit.families.base import Family, LatentSpace
from nbkit.families.facts import Facts, KnownModel
from nbkit.families.text import TextEncoder

WIDTH, TOKENS = 64, 12
FACTS = Facts(
    title="Toy",
    pipeline_name="ToyPipeline",
    code=f"{__name__}:Toy",
    defaults=Hyperparameters(resolution=32, target_layers=("widen", "narrow"), sample_steps=2, sample_guidance=0),
    models=(KnownModel("Toy 1", "someone/toy-1", "Makes noise."),),
    name_hints=("toy",),
    tiny_models=("toy",),
    tiny_code=f"{__name__}:tiny_pipeline",
)


class Stage(nn.Module):
    def __init__(self):
        super().__init__()
        self.widen, self.narrow = nn.Linear(WIDTH, 4 * WIDTH), nn.Linear(4 * WIDTH, WIDTH)

    def forward(self, states):
        return states + self.narrow(self.widen(states).tanh())


class ToyDenoiser(diffusers.ModelMixin, diffusers.ConfigMixin, PeftAdapterMixin):
    _supports_gradient_checkpointing = True

    @register_to_config
    def __init__(self, in_channels=3):
        super().__init__()
        self.entry, self.exit = nn.Linear(in_channels, WIDTH), nn.Linear(WIDTH, in_channels)
        self.stages = nn.ModuleList(Stage() for _ in range(4))
        self.gradient_checkpointing = False

    def forward(self, latents, timesteps, text):
        states = self.entry(latents.movedim(1, -1)) + (text.mean(dim=1) * timesteps.view(-1, 1) / 1000)[:, None, None]
        for stage in self.stages:
            is_checkpointed = self.gradient_checkpointing and torch.is_grad_enabled()
            states = self._gradient_checkpointing_func(stage, states) if is_checkpointed else stage(states)
        return self.exit(states).movedim(-1, 1)


class ToyPipeline(diffusers.DiffusionPipeline, LoraBaseMixin):
    def __init__(self, denoiser, vae, text_encoder, tokenizer, scheduler):
        self.register_modules(
            denoiser=denoiser, vae=vae, text_encoder=text_encoder, tokenizer=tokenizer, scheduler=scheduler
        )

    @torch.no_grad()
    def __call__(self, width, height, num_inference_steps, generator, callback_on_step_end, text=None, **more):
        if text is None:
            ids = self.tokenizer(more["prompt"], padding="max_length", max_length=TOKENS, truncation=True).input_ids
            text = self.text_encoder(torch.tensor([ids])).last_hidden_state
        self.scheduler.set_timesteps(num_inference_steps)
        self.num_timesteps = num_inference_steps
        latents = torch.randn(1, 3, height // 2, width // 2, generator=generator)
        for step, timestep in enumerate(self.scheduler.timesteps):
            latents = self.scheduler.step(self.denoiser(latents, timestep, text), timestep, latents).prev_sample
            callback_on_step_end(self, step, timestep, {"latents": latents})
        images = VaeImageProcessor().postprocess(self.vae.decode(latents).sample)
        return diffusers.ImagePipelineOutput(images)


class Toy(Family):
    classes = (ToyPipeline, ToyDenoiser)
    denoiser, block_lists = "denoiser", ("stages",)
    text_encoders = (TextEncoder("text_encoder", "tokenizer", TOKENS, target_layers=("q_proj", "v_proj")),)

    def latent_space(self, vae_config):
        return LatentSpace(vae_config["latent_channels"], scale=2)

    def encode_image(self, vae, pixels):
        latents = vae.encode(pixels).latents
        return {"mean": latents, "std": torch.zeros_like(latents)}

    def encode_text(self, name, encoder, ids, prompts):
        return {"text": encoder(ids).last_hidden_state}

    def prompt_shapes(self, windows):
        return {"text": (TOKENS, WIDTH)}

    def predict(self, denoiser, noisy, timesteps, prompt, extras):
        return denoiser(noisy, timesteps, prompt["text"])


def tiny_pipeline(name):
    pieces = ["<pad>", "</s>", "<unk>", "▁", *string.ascii_lowercase]
    tokenizer = transformers.T5Tokenizer(vocab=[(piece, -1.0) for piece in pieces], extra_ids=0)
    sizes = {"hidden_size": WIDTH, "intermediate_size": 16, "head_dim": 8, "num_hidden_layers": 1}
    encoder = transformers.Qwen3Model(
        transformers.Qwen3Config(vocab_size=len(pieces), num_attention_heads=1, num_key_value_heads=1, **sizes)
    )
    levels = {f"{side}_block_out_channels": (4, 4) for side in ("encoder", "decoder")}
    vae = diffusers.AutoencoderTiny(latent_channels=3, num_encoder_blocks=(1, 1), num_decoder_blocks=(1, 1), **levels)
    scheduler = diffusers.FlowMatchEulerDiscreteScheduler()
    return ToyPipeline(ToyDenoiser(), vae, encoder, tokenizer, scheduler)
