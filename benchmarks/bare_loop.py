"""The least that trains an SD 1.5 LoRA with diffusers and peft: cached inputs, batch 1, and nothing else."""

import argparse
import itertools
from pathlib import Path
from typing import Literal

import numpy as np
import torch
from diffusers import AutoencoderKL, DDPMScheduler, UNet2DConditionModel
from diffusers.training_utils import cast_training_params
from peft import LoraConfig, get_peft_model_state_dict
from PIL import Image, ImageOps
from safetensors.torch import save_file
from transformers import CLIPTextModel, CLIPTokenizer

from nbkit.workarounds import ignore_outdated_torchao

Precision = Literal["fp32", "fp16", "bf16"]
DTYPES = {"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


@torch.no_grad()
def encode(model: str, photos: str, resolution: int, dtype: torch.dtype) -> tuple[list[torch.Tensor], torch.Tensor]:
    """Each photo's latents, and the prompt's embedding. The encoders do not outlive the call."""
    vae = AutoencoderKL.from_pretrained(model, subfolder="vae").to(DEVICE)
    latents = []
    for file in sorted(Path(photos).iterdir()):
        if file.suffix.lower() in Image.registered_extensions():
            with Image.open(file) as image:
                square = ImageOps.fit(ImageOps.exif_transpose(image).convert("RGB"), (resolution, resolution))
            pixels = torch.from_numpy(np.array(square)).permute(2, 0, 1)[None].contiguous().to(DEVICE) / 127.5 - 1
            latents.append((vae.encode(pixels).latent_dist.sample() * vae.config.scaling_factor).to(dtype))
    tokenizer = CLIPTokenizer.from_pretrained(model, subfolder="tokenizer")
    tokens = tokenizer("sks", padding="max_length", return_tensors="pt").input_ids.to(DEVICE)
    return latents, CLIPTextModel.from_pretrained(model, subfolder="text_encoder").to(DEVICE)(tokens)[0].to(dtype)


class BareLoop:
    """Calling it takes one optimizer step and returns the loss."""

    def __init__(self, model: str, photos: str, resolution: int, precision: Precision) -> None:
        self.dtype = DTYPES[precision]
        latents, self.prompt = encode(model, photos, resolution, self.dtype)
        self.latents = itertools.cycle(latents)
        self.scheduler = DDPMScheduler.from_pretrained(model, subfolder="scheduler")
        self.unet = UNet2DConditionModel.from_pretrained(model, subfolder="unet", torch_dtype=self.dtype)
        self.unet.to(DEVICE).requires_grad_(False).train()
        ignore_outdated_torchao()
        layers = ["to_q", "to_k", "to_v", "to_out.0"]
        self.unet.add_adapter(LoraConfig(r=16, lora_alpha=16, init_lora_weights="gaussian", target_modules=layers))
        if precision == "fp16":  # as in diffusers' script, which leaves a bf16 adapter in bf16
            cast_training_params(self.unet, torch.float32)
        self.trained = [parameter for parameter in self.unet.parameters() if parameter.requires_grad]
        self.optimizer = torch.optim.AdamW(self.trained, lr=1e-4)
        self.scaler = torch.amp.GradScaler(DEVICE, enabled=precision == "fp16")

    def __call__(self) -> float:
        latents = next(self.latents)
        noise = torch.randn_like(latents)
        timesteps = torch.randint(self.scheduler.config.num_train_timesteps, (1,), device=DEVICE)
        noisy = self.scheduler.add_noise(latents, noise, timesteps)
        with torch.autocast(DEVICE, self.dtype, enabled=self.dtype != torch.float32):
            prediction = self.unet(noisy, timesteps, self.prompt).sample
        loss = torch.nn.functional.mse_loss(prediction.float(), noise.float())
        self.scaler.scale(loss).backward()
        self.scaler.unscale_(self.optimizer)
        torch.nn.utils.clip_grad_norm_(self.trained, 1.0)
        self.scaler.step(self.optimizer)
        self.scaler.update()
        self.optimizer.zero_grad()
        return loss.item()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("photos")
    parser.add_argument("adapter", help="the .safetensors file to write")
    parser.add_argument("--steps", type=int, default=8)
    parser.add_argument("--resolution", type=int, default=512)
    parser.add_argument("--precision", choices=DTYPES, default="fp32")
    arguments = parser.parse_args()
    step = BareLoop(arguments.model, arguments.photos, arguments.resolution, arguments.precision)
    for _ in range(arguments.steps):
        print(f"Loss: {step():.4f}")
    save_file(get_peft_model_state_dict(step.unet), arguments.adapter)


if __name__ == "__main__":
    main()
