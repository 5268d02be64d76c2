"""Anima and Anima Turbo: Cosmos' video transformer on one frame."""

from nbkit.config.hyperparameters import Hyperparameters
from nbkit.families.anima.other_trainers import OTHER_TRAINERS
from nbkit.families.facts import NON_COMMERCIAL, Facts, KnownModel, Prompting, Siblings

BASE = "circlestone-labs/Anima-Base-v1.0-Diffusers"

FACTS = Facts(
    title="Anima",
    pipeline_name="AnimaModularPipeline",
    code=f"{__name__}.model:Anima",
    defaults=Hyperparameters(
        resolution=768,
        target_layers=("to_q", "to_k", "to_v", "to_out.0", "ff.net.0.proj", "ff.net.2"),
        sample_steps=30,
        sample_guidance=4.0,
        steps=1000,
        learning_rate=2e-5,  # its makers'
    ),
    distilled_defaults={"sample_steps": 10, "sample_guidance": 1.0},
    siblings=Siblings(
        base=r"anima((base|aesthetic)(v\d+b?)?|preview\d?(base)?)",
        distilled=r"animaturbo(v\d+)?",
        # Base 1.0 and Turbo 1.1.
        hashes={
            "bd43b7cffe1ed1153d9c41e7beb2f18cb1273eafbaa3af3edd6a173dc90a006e": False,
            "fba11953276b57edf59d1dc4f1857ac05aa079c56f982b4d7c20298d57d3f7eb": True,
        },
    ),
    timestep_shift=1.0,
    prompting=Prompting(
        "masterpiece, best quality, score_7, safe", "worst quality, low quality, score_1, score_2, score_3, artist name"
    ),
    kohya_readers=("Forge Neo", "InvokeAI"),
    models=(
        KnownModel("Anima", BASE, "Anime and illustration, from tags or sentences. Downloads 6 GB.", NON_COMMERCIAL),
    ),
    name_hints=("anima-",),
    other_trainers=OTHER_TRAINERS,
    tiny_models=("anima",),
    tiny_code=f"{__name__}.tiny:pipeline",
)
