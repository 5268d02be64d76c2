"""FLUX 3 klein, base and distilled. It also learns edits."""

from nbkit.config.hyperparameters import Hyperparameters
from nbkit.families.facts import Facts, KnownModel
from nbkit.families.flux3.other_trainers import OTHER_TRAINERS

BASE, DISTILLED = "black-forest-labs/flux-3-image-klein-base", "black-forest-labs/flux-3-image-klein"
SHIFT = 6.93

FACTS = Facts(
    title="FLUX 3 klein",
    pipeline_name="Flux3ModularPipeline",
    distilled_pipeline_name="Flux3DistilledModularPipeline",
    code=f"{__name__}.model:Flux3",
    newer_classes={
        "Flux3Transformer2DModel": "models.transformers.transformer_flux3",
        "Flux3LoraLoaderMixin": "loaders.lora_pipeline:Flux2LoraLoaderMixin",
        **dict.fromkeys(("Flux3ModularPipeline", "Flux3DistilledModularPipeline"), "modular_pipelines.flux3"),
        **dict.fromkeys(("Flux3AutoBlocks", "Flux3DistilledAutoBlocks"), "modular_pipelines.flux3"),
    },
    defaults=Hyperparameters(
        resolution=512,
        target_layers=("to_q", "to_k", "to_v", "to_out.0", "ff.linear_in", "ff.linear_out"),
        sample_steps=50,
        sample_guidance=3.5,
        steps=1000,
    ),
    distilled_defaults={"sample_steps": 16, "sample_guidance": 1.0},
    timestep_shift=SHIFT,
    takes_references=True,
    kohya_readers=("InvokeAI", "diffusers"),
    models=(
        KnownModel(
            "FLUX 3 klein",
            BASE,
            "Photos and edits, best from long prompts. Downloads 20 GB.",
            "is FLUX Kommunity, which allows commercial use below US$5 million of revenue",
            is_gated=True,
            distilled=DISTILLED,
        ),
    ),
    name_hints=("flux.?3",),
    other_trainers=OTHER_TRAINERS,
    tiny_models=("flux3",),
    tiny_code=f"{__name__}.tiny:pipeline",
)
