"""FLUX.2 klein, 4B and 9B, base and distilled. It also learns edits, from reference images beside the noisy one."""

from nbkit.config.hyperparameters import Hyperparameters
from nbkit.families.facts import NON_COMMERCIAL, Facts, KnownModel, Siblings
from nbkit.families.klein.other_trainers import OTHER_TRAINERS

BASE_4B, BASE_9B = "black-forest-labs/FLUX.2-klein-base-4B", "black-forest-labs/FLUX.2-klein-base-9B"
DISTILLED_4B, DISTILLED_9B = "black-forest-labs/FLUX.2-klein-4B", "black-forest-labs/FLUX.2-klein-9B"
_ATTENTION = ("to_q", "to_k", "to_v", "to_out.0", "add_q_proj", "add_k_proj", "add_v_proj", "to_add_out")
_TWO_MODELS = "It trains on the base model, and the gallery samples with the distilled one, in 4 steps, as you will."

FACTS = Facts(
    title="FLUX.2 klein",
    pipeline_name="Flux2KleinPipeline",
    code=f"{__name__}.model:Klein",
    defaults=Hyperparameters(
        resolution=512,
        target_layers=(*_ATTENTION, "linear_in", "linear_out", "to_qkv_mlp_proj", "to_out"),
        sample_steps=50,
        sample_guidance=4.0,
        steps=1000,
    ),
    distilled_defaults={"sample_steps": 4, "sample_guidance": 1.0},
    siblings=Siblings(
        base="flux2klein(base[49]b|[49]bbase)",
        distilled="flux2klein[49]b",
        # ComfyUI's two files of 4B.
        hashes={
            "9c5fed22b76baea749d88fc2abe3ad53245e7b21a0d353a762665eea00043b92": False,
            "ec3d4e733a771f61c052fb4856c48b336c55eaf2c65487c2a1faeb9bbda7a343": True,
        },
        once_distilled="^(?!.*base)",
    ),
    takes_references=True,
    kohya_readers=("Forge Neo", "InvokeAI", "diffusers"),
    models=(
        KnownModel(
            "FLUX.2 klein 4B",
            BASE_4B,
            f"A good first choice for photos, styles and edits. {_TWO_MODELS} Downloads 24 GB.",
            distilled=DISTILLED_4B,
            settings={"sample_model": DISTILLED_4B},
        ),
        KnownModel(
            "FLUX.2 klein 9B",
            BASE_9B,
            f"Finer than 4B, at twice the time. {_TWO_MODELS} Downloads 53 GB.",
            NON_COMMERCIAL,
            is_gated=True,
            distilled=DISTILLED_9B,
            settings={"sample_model": DISTILLED_9B},
        ),
    ),
    name_hints=("(?<!image.)klein",),
    other_trainers=OTHER_TRAINERS,
    tiny_models=("klein",),
    tiny_code=f"{__name__}.tiny:pipeline",
)
