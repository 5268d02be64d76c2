"""The models that the form offers, and what a user should know of one before it is downloaded."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from nbkit import demo


@dataclass(frozen=True)
class KnownModel:
    title: str
    model: str
    # One line: what it is good for, and what it needs.
    summary: str
    # Its licence, if that restricts use.
    licence: str | None = None
    is_gated: bool = False
    # Its distilled sibling, which takes the same LoRAs and draws in a few steps.
    distilled: str | None = None
    # The settings that choosing it in the form brings.
    settings: Mapping[str, object] = field(default_factory=dict)
    # For a model whose own configs cannot be relied on to say so. It also has zero terminal SNR.
    predicts_velocity: bool = False

    @property
    def terms(self) -> str:
        licence = f"Its licence {self.licence}: read it on the model's page." if self.licence else ""
        gate = " It is gated: accept its terms on Hugging Face, and give a token." if self.is_gated else ""
        return (licence + gate).strip()


KLEIN_4B, KLEIN_9B = "black-forest-labs/FLUX.2-klein-4B", "black-forest-labs/FLUX.2-klein-9B"
KLEIN_BASE_4B, KLEIN_BASE_9B = "black-forest-labs/FLUX.2-klein-base-4B", "black-forest-labs/FLUX.2-klein-base-9B"
Z_IMAGE, Z_IMAGE_TURBO = "Tongyi-MAI/Z-Image", "Tongyi-MAI/Z-Image-Turbo"
ANIMA = "circlestone-labs/Anima-Base-v1.0-Diffusers"
KREA_2, KREA_2_TURBO = "krea/Krea-2-Raw", "krea/Krea-2-Turbo"
_NON_COMMERCIAL = "forbids commercial use"
_KLEIN = "It trains on the base model, and the gallery draws with the distilled one, in 4 steps, as you will."
_ANIME = "An SDXL for anime, prompted with booru tags."

CATALOG = (
    KnownModel("Tiny demo model", demo.NAME, "Draws tiny shapes, to try the notebook. It needs no GPU."),
    KnownModel(
        "FLUX.2 klein 4B",
        KLEIN_BASE_4B,
        f"A good first choice for photos, styles and edits. {_KLEIN} Downloads 24 GB.",
        distilled=KLEIN_4B,
        settings={"sample_model": KLEIN_4B},
    ),
    KnownModel(
        "FLUX.2 klein 9B",
        KLEIN_BASE_9B,
        f"Finer than 4B, at twice the time. {_KLEIN} Downloads 53 GB.",
        _NON_COMMERCIAL,
        is_gated=True,
        distilled=KLEIN_9B,
        settings={"sample_model": KLEIN_9B},
    ),
    KnownModel(
        "Z-Image Turbo",
        Z_IMAGE_TURBO,
        "Realistic photos in 8 steps. It trains under an adapter that keeps it that fast. Downloads 33 GB.",
    ),
    KnownModel("Z-Image", Z_IMAGE, "More varied than Turbo, with negative prompts, in 50 steps. Downloads 21 GB."),
    KnownModel("Anima", ANIMA, "Anime and illustration, from tags or sentences. Downloads 6 GB.", _NON_COMMERCIAL),
    KnownModel(
        "Krea 2",
        KREA_2,
        "Styles and looks. The largest here: on a T4, NF4 weights at 512 px. Downloads 36 GB.",
        "is Krea's community licence, which limits commercial use",
        is_gated=True,
        distilled=KREA_2_TURBO,
    ),
    KnownModel(
        "FLUX.1-dev",
        "black-forest-labs/FLUX.1-dev",
        "Photos and lettering, with many LoRAs to mix. Slow on a T4. Downloads 34 GB.",
        _NON_COMMERCIAL,
        is_gated=True,
    ),
    KnownModel("SDXL", "stabilityai/stable-diffusion-xl-base-1.0", "Works in every tool, at 1024 px. Downloads 7 GB."),
    KnownModel(
        "Illustrious XL",
        "OnomaAIResearch/Illustrious-xl-early-release-v0",
        f"{_ANIME} Most anime checkpoints descend from it.",
        "makes you share what you derive on the same terms",
    ),
    KnownModel(
        "Pony Diffusion V6 XL",
        "AstraliteHeart/pony-diffusion-v6/v6.safetensors",
        'An SDXL for cartoon and furry art. Its prompts start with tags such as "score_9".',
        "limits commercial use",
    ),
    KnownModel("NoobAI XL 1.1", "Laxhar/noobai-XL-1.1", f"{_ANIME} It predicts noise.", _NON_COMMERCIAL),
    KnownModel(
        "NoobAI XL V-Pred 1.0",
        "Laxhar/noobai-XL-Vpred-1.0",
        f"{_ANIME} It predicts velocity, for deeper darks and colours.",
        _NON_COMMERCIAL,
        predicts_velocity=True,
    ),
    KnownModel(
        "Stable Diffusion 1.5",
        "stable-diffusion-v1-5/stable-diffusion-v1-5",
        "Old, small and the fastest to train, at 512 px.",
    ),
)


def known_model(name: str | None) -> KnownModel | None:
    """The entry of a hub id, of a file in its repository, or of its distilled sibling, which has the same terms."""

    def repository(model: str) -> list[str]:
        return model.lower().split("/")[:2]

    ids = ((entry, model) for entry in CATALOG for model in (entry.model, entry.distilled) if model and name)
    return next((entry for entry, model in ids if repository(model) == repository(name or "")), None)
