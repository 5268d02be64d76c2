"""Z-Image and Z-Image Turbo."""

from nbkit.config.hyperparameters import Hyperparameters
from nbkit.families.facts import Facts, KnownModel, Siblings
from nbkit.families.z_image.other_trainers import OTHER_TRAINERS

BASE, TURBO = "Tongyi-MAI/Z-Image", "Tongyi-MAI/Z-Image-Turbo"

FACTS = Facts(
    title="Z-Image",
    pipeline_name="ZImagePipeline",
    code=f"{__name__}.model:ZImage",
    defaults=Hyperparameters(
        resolution=512,
        target_layers=("to_q", "to_k", "to_v", "to_out.0", "w1", "w2", "w3"),
        sample_steps=50,
        sample_guidance=5.0,
        steps=1000,
    ),
    distilled_defaults={"sample_steps": 8, "sample_guidance": 0.0},
    siblings=Siblings(
        base="zimage(base)?",
        distilled="zimageturbo",
        # ComfyUI's two files in bf16.
        hashes={
            "996a67d3ff666946b1c25cbc16d1b1918b6cc0ac166309e23fe3b3d830263dee": False,
            "2407613050b809ffdff18a4ac99af83ea6b95443ecebdf80e064a79c825574a6": True,
        },
        once_distilled="^(?!.*de.?turbo).*(turbo|zit)",
    ),
    training_adapter="ostris/zimage_turbo_training_adapter/zimage_turbo_training_adapter_v2.safetensors",
    training_adapter_fits={"dim": 3840, "n_layers": 30},
    timestep_shift=2.0,
    kohya_readers=("Forge Neo", "InvokeAI", "diffusers"),
    models=(
        KnownModel(
            "Z-Image Turbo",
            TURBO,
            "Realistic photos in 8 steps. It trains under an adapter that keeps it that fast. Downloads 21 GB.",
            smaller_file="Comfy-Org/z_image_turbo/split_files/diffusion_models/z_image_turbo_bf16.safetensors",
        ),
        KnownModel("Z-Image", BASE, "More varied than Turbo, with negative prompts, in 50 steps. Downloads 21 GB."),
    ),
    name_hints=("z-image", "z_image"),
    other_trainers=OTHER_TRAINERS,
    tiny_models=("z-image",),
    tiny_code=f"{__name__}.tiny:pipeline",
)
