"""FLUX.1 dev and schnell."""

from nbkit.config.hyperparameters import Hyperparameters
from nbkit.families.facts import NON_COMMERCIAL, Facts, KnownModel
from nbkit.families.flux.other_trainers import OTHER_TRAINERS

DEV, SCHNELL = "black-forest-labs/FLUX.1-dev", "black-forest-labs/FLUX.1-schnell"

FACTS = Facts(
    title="FLUX.1",
    pipeline_name="FluxPipeline",
    code=f"{__name__}.model:Flux",
    defaults=Hyperparameters(
        resolution=512,
        target_layers=("to_q", "to_k", "to_v", "to_out.0", "add_q_proj", "add_k_proj", "add_v_proj", "to_add_out"),
        sample_steps=20,
        sample_guidance=3.5,
        steps=1000,
        learning_rate=2e-4,
    ),
    distilled_defaults={"sample_steps": 4, "sample_guidance": 0.0},
    training_adapter="ostris/FLUX.1-schnell-training-adapter/pytorch_lora_weights.safetensors",
    training_adapter_fits={"num_attention_heads": 24, "num_layers": 19, "num_single_layers": 38},
    earlier_defaults={"usual_training_adapter": None},
    kohya_readers=("InvokeAI", "diffusers"),
    models=(
        KnownModel(
            "FLUX.1-dev",
            DEV,
            "Photos and lettering, with many LoRAs to mix. Slow on a T4. Downloads 34 GB.",
            NON_COMMERCIAL,
            is_gated=True,
        ),
    ),
    name_hints=("flux",),
    other_trainers=OTHER_TRAINERS,
    tiny_models=("flux-dev", "flux-schnell"),
    tiny_code=f"{__name__}.tiny:pipeline",
)
