"""Krea 2 Raw and Turbo."""

from nbkit.config.hyperparameters import Hyperparameters
from nbkit.families.facts import Facts, KnownModel, Siblings
from nbkit.families.krea.other_trainers import OTHER_TRAINERS

RAW, TURBO = "krea/Krea-2-Raw", "krea/Krea-2-Turbo"

FACTS = Facts(
    title="Krea 2",
    pipeline_name="Krea2Pipeline",
    code=f"{__name__}.model:Krea",
    defaults=Hyperparameters(
        resolution=512,
        target_layers=("to_q", "to_k", "to_v", "to_out.0", "to_gate", "ff.gate", "ff.up", "ff.down"),
        sample_steps=28,
        sample_guidance=4.5,
        steps=1000,
    ),
    distilled_defaults={"sample_steps": 8, "sample_guidance": 0.0},
    siblings=Siblings(base="krea2raw", distilled="krea2turbo", once_distilled="turbo"),
    training_adapter="ostris/krea2_turbo_training_adapter/krea2_turbo_training_adapter_v1.safetensors",
    training_adapter_fits={"num_attention_heads": 48, "num_layers": 28},
    earlier_defaults={"usual_training_adapter": None},
    timestep_shift=2.5,
    kohya_readers=("Forge Neo", "InvokeAI"),
    models=(
        KnownModel(
            "Krea 2",
            RAW,
            "Styles and looks. The largest here: on a T4, NF4 weights at 512 px. Downloads 36 GB.",
            "is Krea's community licence, which limits commercial use",
            is_gated=True,
            distilled=TURBO,
        ),
    ),
    name_hints=("krea",),
    other_trainers=OTHER_TRAINERS,
    tiny_models=("krea",),
    tiny_code=f"{__name__}.tiny:pipeline",
)
