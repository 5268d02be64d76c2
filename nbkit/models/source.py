"""Where each component of a model comes from: a diffusers folder, a single file, or a separate VAE."""

from pathlib import Path
from typing import Any

from nbkit.config import Config
from nbkit.errors import Error, some_of
from nbkit.models import original_names
from nbkit.models.folder import INDEX, ModelFolder
from nbkit.models.hub import AbsentError
from nbkit.models.original_names import Part
from nbkit.models.single_file import SingleFile, is_single_file

# The usual schedulers that can start from pure noise.
_ZERO_SNR_SCHEDULERS = ("DDIMScheduler", "DDPMScheduler", "EulerDiscreteScheduler", "EulerAncestralDiscreteScheduler")
# What makes latents mean the same, with diffusers' defaults.
_LATENT_SPACE = {"latent_channels": 4, "scaling_factor": 0.18215}


class ModelSource:
    """Opening one reads only small files and headers."""

    def __init__(self, config: Config) -> None:
        self.name = config.model
        self.file = SingleFile(config.model, config.revision) if is_single_file(config.model) else None
        self.notes: list[str] = []
        # The components that come from a single file, and those in another folder than the model's.
        self.in_files: dict[str, tuple[SingleFile, Part]] = {}
        self._elsewhere: dict[str, tuple[ModelFolder, str]] = {}
        self._changes: dict[str, dict[str, Any]] = {}
        if self.file:
            self._folder = _components_for(self.file, config)
            parts = self.file.layout.parts.items()
            self.in_files = {name: (self.file, part) for name, part in parts if self.file.prefix_of(part) is not None}
        else:
            self._folder = ModelFolder(config.model, config.revision, config.variant)
        if config.variant and config.variant not in (variants := self._folder.variants()):
            others = f"only {some_of(sorted(variants))}" if variants else "nor any other"
            raise Error(f"{self._folder.name} has no variant {config.variant!r}, {others}. Change or drop variant.")
        if config.revision and not self.hub_id:
            self.notes.append("revision has no effect, because the model is not from Hugging Face.")
        if config.components_from and not self.file:
            self.notes.append("components_from has no effect, because the model is not a single file.")
        self.index = self._folder.read_json(INDEX)
        if config.vae:
            self._take_vae(config.vae)
        if "unet" in self.index:
            self._settle_prediction(config)
        elif config.prediction_type or config.zero_terminal_snr:
            raise Error("prediction_type and zero_terminal_snr are for SD and SDXL. Leave them out for this model.")

    @property
    def hub_id(self) -> str | None:
        """With a single file's path after it."""
        return (self.file or self._folder).hub_id

    def folder_of(self, component: str) -> tuple[ModelFolder, str]:
        """The folder that has its config, and its name there. Its weights are there unless it is `in_files`."""
        return self._elsewhere.get(component, (self._folder, component))

    def config(self, component: str) -> dict[str, Any]:
        folder, name = self.folder_of(component)
        return folder.config(name) | self._changes.get(component, {})

    def fingerprint(self, component: str) -> str:
        """Changes when a component's weights do. Needs no download, and reads about a megabyte a file."""
        folder, name = self.folder_of(component)
        return self.in_files[component][0].fingerprint if component in self.in_files else folder.fingerprint(name)

    def download_bytes(self, components: dict[str, bool]) -> int:
        """Of these components' weights, each with whether 16 bits will do, for a runtime that has none of them."""
        files = {self.in_files[name][0] for name in components if name in self.in_files}
        folders = ((*self.folder_of(name), half) for name, half in components.items() if name not in self.in_files)
        in_folders = sum(folder.download_bytes(name, half) for folder, name, half in folders)
        return in_folders + sum(file.download_bytes() for file in files)

    def _take_vae(self, name: str) -> None:
        if is_single_file(name):
            self.in_files["vae"] = (file := SingleFile(name), file.lone_vae())
            return
        own = self.config("vae")
        try:
            self._elsewhere["vae"] = ModelFolder(name, first_file="config.json"), ""
        except AbsentError:
            self._elsewhere["vae"] = ModelFolder(name, first_file="vae/config.json"), "vae"
        self.in_files.pop("vae", None)
        other = self.config("vae")
        is_alike = all(other.get(key, usual) == own.get(key, usual) for key, usual in _LATENT_SPACE.items())
        if other.get("_class_name") != own.get("_class_name") or not is_alike:
            raise Error(f"vae is {name}, which is not a VAE for {self.name}. Give one made for the same model family.")

    def _settle_prediction(self, config: Config) -> None:
        stated = self.config("scheduler")
        published = stated.get("prediction_type", "epsilon"), stated.get("rescale_betas_zero_snr", False)
        prediction, zero_snr = self.file.prediction() if self.file else published
        prediction = config.prediction_type or prediction
        zero_snr = zero_snr if config.zero_terminal_snr is None else config.zero_terminal_snr
        if self.file:
            schedule = ", with zero terminal SNR" * zero_snr
            self.notes.append(
                f"{Path(self.name).name} is read as {self.file.layout.spec_name}, predicting {prediction}{schedule}. "
                "If its page says otherwise, set prediction_type and zero_terminal_snr."
            )
        if (prediction, zero_snr) == published:
            return
        if zero_snr and prediction == "epsilon":
            raise Error('Zero terminal SNR needs prediction_type="v_prediction". Set that, or zero_terminal_snr=False.')
        self._changes["scheduler"] = {"prediction_type": prediction, "rescale_betas_zero_snr": zero_snr}
        if zero_snr:
            self._changes["scheduler"]["timestep_spacing"] = "trailing"
            if self.index["scheduler"][1] not in _ZERO_SNR_SCHEDULERS:
                self.index["scheduler"] = ["diffusers", "EulerDiscreteScheduler"]
        if self.file and self.file.layout is original_names.SD2 and self.config("unet")["sample_size"] == 96:
            # Of SD 2's models, those that predict noise were trained at 512 pixels, not 768.
            self._changes["unet"] = {"sample_size": 64} if prediction == "epsilon" else {}

    @property
    def scheduler_changes(self) -> dict[str, Any]:
        """To the published config."""
        return self._changes.get("scheduler", {})


def _components_for(file: SingleFile, config: Config) -> ModelFolder:
    name = config.components_from or file.layout.original
    try:
        folder = ModelFolder(name, variant=config.variant)
    except Error as error:
        raise Error(
            f"{file.name} needs the configs and tokenizers of {name}, or of a model that components_from names. {error}"
        ) from None
    index = folder.read_json(INDEX)
    if {name for name in ("unet", "transformer", "text_encoder_2") if name in index} != file.layout.parts.keys() - {
        "vae",
        "text_encoder",
    }:
        raise Error(
            f"components_from is {name}, of another family than {file.name}. Give one like {file.layout.original}."
        )
    return folder
