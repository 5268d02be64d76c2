"""Qwen-Image 2.1 and its Turbo. It also learns edits, and transparency."""

from nbkit.config.hyperparameters import Hyperparameters
from nbkit.families.facts import Facts, KnownModel, Siblings
from nbkit.families.qwen_image.other_trainers import OTHER_TRAINERS

BASE, TURBO = "Qwen/Qwen-Image-2.1", "Qwen/Qwen-Image-2.1-Turbo"

FACTS = Facts(
    title="Qwen-Image 2.1",
    pipeline_name="QwenImage21Pipeline",
    code=f"{__name__}.model:QwenImage",
    newer_classes={
        "QwenImage21Transformer2DModel": "models.transformers.transformer_qwenimage21",
        "AutoencoderKLQwenImage21": "models.autoencoders.autoencoder_kl_qwenimage21",
        "QwenImage21Pipeline": "pipelines.qwenimage21",
    },
    defaults=Hyperparameters(
        resolution=512,
        target_layers=("to_q", "to_k", "to_v", "to_out.0", "img_mlp.gate_layer", "img_mlp.proj", "img_mlp.out"),
        sample_steps=40,
        sample_guidance=1.0,
        steps=1000,
    ),
    distilled_defaults={"sample_steps": 8},
    siblings=Siblings(base="qwenimage21", distilled="qwenimage21turbo"),
    training_adapter=(
        "ShootTheSound/Fizgig-Qwen-Image-2.1-Training-Adapter/fizgig_qwen_image_2.1_training_adapter_v2.safetensors"
    ),
    training_adapter_fits={"num_attention_heads": 32, "num_layers": 32},
    takes_references=True,
    learns_transparency=True,
    kohya_readers=("Forge Neo", "InvokeAI", "diffusers"),
    models=(
        KnownModel(
            "Qwen-Image 2.1",
            BASE,
            "Lettering, edits and transparent pictures. Downloads 33 GB.",
            "forbids commercial use, and makes a shared LoRA credit Qwen",
            distilled=TURBO,
        ),
    ),
    name_hints=("qwen.?image.?2.?1",),
    other_trainers=OTHER_TRAINERS,
    tiny_models=("qwen-image",),
    tiny_code=f"{__name__}.tiny:pipeline",
)
