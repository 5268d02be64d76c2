"""The settings made so far from another trainer's command or config, and the steps that those trainers share."""

import math
import os
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path, PureWindowsPath
from typing import Any

from nbkit.config import Config
from nbkit.config.hyperparameters import RELATIVE_RATE
from nbkit.config.overrides import overridden
from nbkit.config.schema import idle_settings
from nbkit.errors import Error
from nbkit.families import FAMILIES
from nbkit.families.facts import Facts
from nbkit.families.other_trainers import OtherTrainers, ShiftBySize
from nbkit.importers.documents import read_document
from nbkit.importers.keys import Findings, Keys, Rules
from nbkit.runtime import gpu_without_bf16

MOST_PROBLEMS, LARGEST_RANK, _SMALLEST_SIDE = 10, 1024, 16
ACCESS_TOKEN = re.compile(r"hf_[A-Za-z0-9]{20,}")
# The settings that name a file or a folder.
LOCATIONS = """
    model data output vae components_from training_adapter sample_model masks references class_data start_from
    branch_from
""".split()  # noqa: SIM905
_MAY_BE_REMOTE = ("model", "vae", "components_from", "training_adapter")
# The choices of accelerate, which diffusers' scripts and kohya's pass on.
PRECISIONS = {"no": "fp32", "fp16": "fp16", "bf16": "bf16"}
TRACKERS = {"tensorboard": ("tensorboard",), "wandb": ("wandb",), "all": ("tensorboard", "wandb")}
# What the tables of optimizers call DAdaptAdam, which is a form of "prodigy" here.
D_ADAPTATION = "d_adaptation"
# Under warmup_init, Adafactor's relative step rises by 1e-6 at each step.
_RELATIVE_WARM_UP = 10_000
# The optimizer libraries' own defaults, where they are not nbkit's.
_OPTIMIZER_DEFAULTS: dict[str, dict[str, Any]] = {
    "prodigy": {"weight_decay": 0.0, "prodigy_bias_correction": False, "prodigy_safeguard_warmup": False},
    "adafactor": {"weight_decay": 0.0},
    "adamw_schedulefree": {"weight_decay": 0.0},
}
_PRODIGY_OPTIONS = {
    "d_coef": ("prodigy_d_coef", float),
    "beta3": ("prodigy_beta3", float),
    "decouple": ("prodigy_decouple", bool),
    "use_bias_correction": ("prodigy_bias_correction", bool),
    "safeguard_warmup": ("prodigy_safeguard_warmup", bool),
}
# What nbkit does by default, and another trainer only if its config says so.
_NOT_THEIRS = {"preservation": 0.0}
# A rate from here up is a multiplier, for an optimizer that finds its own step size.
SMALLEST_MULTIPLIER = 0.1
NO_TEXTUAL_INVERSION = "has no textual inversion alone, and learns new tokens beside an adapter, with placeholders"
# Why a range that cuts off a distribution's ends cannot be followed.
SQUEEZES = "squeezes the distribution of timesteps into a range, and does not cut off its ends"


def records() -> list[OtherTrainers]:
    return [facts.other_trainers for facts in FAMILIES]


def family_where(holds: Callable[[OtherTrainers], object]) -> Facts | None:
    """Of several, the one that was registered last."""
    return next((facts for facts in reversed(FAMILIES) if holds(facts.other_trainers)), None)


def with_plain_spaces(value: Any, setting: str = "") -> Any:
    """A web page's no-break spaces are other tokens in a prompt. A file's name may really have them."""
    if isinstance(value, dict):
        return {name: with_plain_spaces(each, name) for name, each in value.items()}
    if isinstance(value, list | tuple):
        return [with_plain_spaces(each, setting) for each in value]
    return value.replace("\xa0", " ") if isinstance(value, str) and setting not in LOCATIONS else value


def located(location: str, beside: Path | None) -> str:
    """A relative path is tried from the current folder, then from `beside`. Anything else stays as it is."""
    if os.path.exists(os.path.expanduser(location)):  # noqa: PTH110, PTH111 (these never raise)
        return location
    paths = (folder / location.replace("\\", "/") for folder in (Path(), beside or Path()))
    return next((str(path) for path in paths if os.path.exists(path)), location)  # noqa: PTH110


@dataclass
class Translation(Findings):
    overrides: Mapping[str, Any]
    # The settings to use for a model, data or output that the config does not name.
    fallbacks: Mapping[str, Any]
    # The folder of the file that is being read.
    beside: Path | None = None
    family: Facts = field(default_factory=lambda: next(each for each in FAMILIES if each.other_trainers.is_assumed))
    settings: dict[str, Any] = field(default_factory=dict)
    # The key or flag that each setting came from.
    key_of: dict[str, str] = field(default_factory=dict)
    without_effect: list[str] = field(default_factory=list)
    not_found: list[str] = field(default_factory=list)
    # Whether that trainer spends half of its samples on class images.
    has_class_images: bool = False

    def __getitem__(self, setting: str) -> Any:
        return self.overrides.get(setting, self.settings.get(setting))

    @property
    def record(self) -> OtherTrainers:
        return self.family.other_trainers

    @property
    def is_unet(self) -> bool:
        return not self.family.is_flow

    def is_distilled(self, model: object) -> bool:
        return bool(self.record.distilled and re.search(self.record.distilled, str(model).lower()))

    def choose_family(self, key: str, name: str | None, names_of: Callable[[OtherTrainers], Iterable[str]]) -> None:
        """By what that trainer calls it. `key` is blamed for an unknown name, and no name changes nothing."""
        families = {each: facts for facts in FAMILIES for each in names_of(facts.other_trainers)}
        if name and name.lower() not in families:
            raise Error(f"{key} is a model that nbkit does not train. It has {', '.join(families)}.")
        self.family = families[name.lower()] if name else self.family

    def count(self, setting: str) -> int:
        """The setting as a number, which a flag gives as text. A wrong value is reported with the other settings."""
        return int(text) if re.fullmatch(r"\d{1,18}", text := str(self[setting])) else 0

    def put(self, **settings: Any) -> None:
        self.settings |= {name: value for name, value in settings.items() if value is not None}

    def copy(self, keys: Keys, key: str, setting: str, kind: Any, default: Any = None) -> None:
        if setting in self.overrides:
            keys.skip(key)
            return
        self.put(**{setting: keys.get(key, kind, default)})
        if key in keys:
            self.key_of[setting] = keys.name(key)

    def choose(self, keys: Keys, key: str, setting: str, choices: Mapping[str, Any], default: str | None) -> None:
        if setting in self.overrides:
            keys.skip(key)
        else:
            self.put(**{setting: keys.choice(key, choices, default)})

    def refuse(self, name: str, reason: str, replaced_by: str | None = None) -> None:
        """`reason` completes "nbkit ...". An override of `replaced_by` takes the key's place."""
        if replaced_by not in self.overrides:
            remedy = f"Change it, or pass {replaced_by}=..." if replaced_by else "Change it."
            self.problems.append(f"{name} cannot be followed: nbkit {reason}. {remedy}")

    def ignore(self, keys: Keys, *names: str) -> None:
        """For the keys that their own trainer would not use in this run either."""
        self.without_effect += [keys.name(name) for name in names if name in keys]
        keys.skip(*names)

    def path(self, keys: Keys, key: str, setting: str | None = None) -> str | None:
        """The key's location, which is noted if it is not here. None if `setting` is overridden."""
        if setting in self.overrides:
            keys.skip(key)
            return None
        if not (location := keys.get(key, str, "").strip()):
            return None
        location = located(os.path.expandvars(location), self.beside)
        is_remote = setting in _MAY_BE_REMOTE and re.fullmatch(r"demo|\w+://.*|\w[\w.-]*/[\w.-]+(/.*)?", location)
        if not is_remote and not os.path.exists(os.path.expanduser(location)):  # noqa: PTH110, PTH111
            self.not_found.append(keys.name(key))
        return location

    def companion(self, keys: Keys, key: str) -> Path | None:
        """A file that the config names. On another machine, it is most likely beside the config."""
        if not (location := keys.get(key, str, "").strip()):
            return None
        name = PureWindowsPath(location).name
        for candidate in (located(location, self.beside), str((self.beside or Path()) / name), name):
            if os.path.isfile(path := os.path.expanduser(candidate)):  # noqa: PTH111, PTH113
                return Path(path)
        return None

    def companion_with_data(self, keys: Keys, key: str) -> Any:
        """The content of the file that lists the images, or None if the run can do without it."""
        if path := self.companion(keys, key):
            return read_document(path)
        missing = f"The file that {keys.name(key)} names is not here"
        if "data" not in self.overrides and "data" not in self.fallbacks:
            raise Error(f"{missing}. Put it beside the config or in the current folder, or pass data=...")
        is_pasted_toml = not self.beside and key == "dataset_config" and not keys.is_strict
        remedy = "Paste both files, that one last." if is_pasted_toml else "Check the number of steps."
        self.notes.append(f"{missing}, so its repeats and other settings are missing. {remedy}")
        return None

    def put_output(self, folder: str, name: str) -> None:
        """Those trainers keep many runs in one folder, and nbkit one."""
        if os.name != "nt" and PureWindowsPath(folder).drive:
            folder, name = "", name or PureWindowsPath(folder).name
            if "output" not in self.overrides:
                self.notes.append(f"The output folder is on a Windows drive, so the run goes to {name}.")
        if folder or name:
            self.put(output=str(Path(located(folder, self.beside).replace("\\", "/"), name)))

    def put_precision(self, keys: Keys, key: str, choices: Mapping[str, str]) -> None:
        self.choose(keys, key, "precision", choices, None)
        if self.settings.get("precision") == "bf16" and (gpu := gpu_without_bf16()):
            self.put(precision="auto")
            self.notes.append(f'{keys.name(key)} becomes precision="auto", because {gpu} only emulates bf16.')

    def put_processes(self, processes: int) -> None:
        if processes > 1 and "accumulation" in self.settings and "accumulation" not in self.overrides:
            self.settings["accumulation"] *= processes
            self.notes.append(
                f"{processes} processes make accumulation {self['accumulation']}, because batch_size x accumulation "
                "is the whole batch here, on any number of GPUs."
            )

    def put_rates(self, denoiser: float, text_encoders: Iterable[float]) -> None:
        """`text_encoders` has a rate for each one that learns."""
        rates = [rate for rate in text_encoders if rate]
        self.put(train_text_encoder=bool(rates))
        if self.settings.get("adafactor_relative_step"):
            return
        if len(set(rates)) > 1:
            self.refuse("A second text encoder rate", "has one rate for all text encoders", "text_encoder_lr")
        if "optimizer" in self.overrides and (denoiser >= SMALLEST_MULTIPLIER) != (self["optimizer"] == "prodigy"):
            if "learning_rate" not in self.overrides:
                self.notes.append("The config's learning rates are for another optimizer, so nbkit's default is used.")
            return
        if self["optimizer"] == "prodigy" and rates and rates[0] != denoiser and self["train_text_encoder"]:
            self.notes.append(
                f"With Prodigy, the text encoders learn at the denoiser's rate, not at {rates[0]:g}. "
                "To freeze them, pass train_text_encoder=False."
            )
        self.put(learning_rate=denoiser, text_encoder_lr=rates[0] if rates else None)

    def put_optimizer_options(self, options: Keys, betas: list[float | None]) -> None:
        """`options` are the arguments of the optimizer's class, which all of these trainers pass on."""
        if "optimizer" in self.overrides or not self["optimizer"]:
            options.skip(*options.values)
            return
        if self["optimizer"] == D_ADAPTATION:
            self.put(optimizer="prodigy", d_adaptation=True, prodigy_decouple=False)
            if str(options.values.get("growth_rate")).lower() != "inf":
                self.copy(options, "growth_rate", "d_adaptation_growth", float)
        self.put(**_OPTIMIZER_DEFAULTS.get(self["optimizer"], {}))
        self.copy(options, "weight_decay", "weight_decay", float)
        if self["optimizer"] != "adafactor":
            self.put(**dict(zip(("adam_beta1", "adam_beta2"), betas, strict=False)))
            self.copy(options, "eps", "adam_epsilon", float)
        for key, (setting, kind) in _PRODIGY_OPTIONS.items() if self["optimizer"] == "prodigy" else ():
            self.copy(options, key, setting, kind)

    def put_adafactor(self, options: Keys, default: bool) -> bool:
        """Returns whether it has rates of its own. `default` is the trainer's, for both of the keys that say so."""
        if self["optimizer"] != "adafactor" or "optimizer" in self.overrides:
            return False
        is_relative, scales = (options.get(key, bool, default) for key in ("relative_step", "scale_parameter"))
        warms_up = options.get("warmup_init", bool, False)
        # A learning_rate of the user's is used as it is.
        if not (is_relative or scales or warms_up) or "learning_rate" in self.overrides:
            return False
        if not (scales and (is_relative or warms_up)):
            reason = "has Adafactor's relative_step and scale_parameter only together"
            self.refuse(options.name("relative_step" if scales else "scale_parameter"), reason, "learning_rate")
        self.put(adafactor_relative_step=True, lr_warmup_steps=_RELATIVE_WARM_UP if warms_up else 0)
        self.notes.append(
            f"With relative_step, Adafactor ignores the config's rates and schedule, and takes up to {RELATIVE_RATE:g} "
            "of each tensor's size."
        )
        return True

    def put_warm_up(self, name: str, length: float, is_share: bool) -> None:
        steps = self.count("steps")
        if is_share and length and not steps and "lr_warmup_steps" not in self.overrides:
            self.notes.append(f"There is no warm-up: {name} is a share of steps not yet counted. Set lr_warmup_steps.")
        self.put(lr_warmup_steps=int(length * steps if is_share else length))

    def _make_room_for_class_images(self) -> None:
        """Those trainers count class images among a step's samples, and nbkit adds one to each photo."""
        if not self.has_class_images:
            return
        why = "Half of that trainer's samples are class images, and nbkit puts one beside each photo"
        for name in ("batch_size", "accumulation"):
            if name not in self.overrides and self.count(name) and self.count(name) % 2 == 0:
                self.settings[name] //= 2
                self.notes.append(f"{why}. So {name} is {self[name]}, which makes the same steps.")
                return
        own_length = self.overrides.keys() & {"steps", "epochs"}
        # Under a length of the user's, a warm-up has been counted in nbkit's steps already.
        for name in ("sample_every", "checkpoint_every", *(() if own_length else ("steps", "lr_warmup_steps"))):
            if self.settings.get(name):
                self.settings[name] = math.ceil(self.settings[name] / 2)
        if (rules := self.settings.get("lr_rules")) and not own_length:
            self.put(lr_rules=re.sub(r"(?<=:)\d+", lambda step: str(math.ceil(int(step[0]) / 2)), rules))
        if self["steps"] and not own_length:
            self.notes.append(f"{why}. So steps is {self['steps']}, which shows each photo as often.")

    def put_whole_lokr(self) -> None:
        """Those trainers ask for a LoKr without a low rank by giving a huge one. Its scale is then 1."""
        self.settings |= {"rank": LARGEST_RANK, "alpha": None}
        if 0 < self.count("lokr_factor") < 16:
            self.notes.append(f"A LoKr factor with a side above {2 * LARGEST_RANK} gets rank {LARGEST_RANK}.")

    def check_convolutions(self, name: str, rank: int, alpha: float) -> None:
        own_rank, own_alpha = self.settings.get("rank"), self.settings.get("alpha")
        if not own_rank or not own_alpha:
            return
        if not math.isclose(alpha / rank, own_alpha / own_rank):
            self.refuse(name, "scales convolutions by the same alpha / rank as the other layers", "alpha")
        if rank != own_rank:
            self.notes.append(f"Convolutions get the same rank as the other layers, not that of {name}.")

    def put_shift_by_size(self, end: ShiftBySize | None) -> None:
        sides = self["resolution"] if isinstance(self["resolution"], list | tuple) else [self["resolution"]]
        patches = [(int(side) / 16) ** 2 for side in sides if re.fullmatch(r"\d{1,9}", str(side))]
        if not (end and self.record.shift_by_size and patches):
            return
        logarithm = 0.5 + (end.logarithm - 0.5) * (sum(patches) / len(patches) - 256) / (end.patches - 256)
        self.put(timestep_shift=round(math.exp(min(logarithm, 4)), 3))
        if len(patches) > 1:
            self.notes.append("All resolutions get one timestep_shift, that of their mean area.")

    def put_timestep_range(self, name: str, lowest: int, highest: int, obstacle: str | None = None) -> None:
        """Of 1000 timesteps, from the least noisy, and without `highest`. `obstacle` completes "nbkit ..."."""
        if (lowest, highest) == (0, 1000):
            return
        if not 0 <= lowest < highest <= 1000:
            obstacle = "needs a lowest timestep below the highest, both within the model's"
        if obstacle:
            self.refuse(name, obstacle, "timestep_range")
        else:
            self.put(timestep_range=(lowest / 1000, highest / 1000))

    def sample_line(self, sample: Keys, steps_key: str, guidance: float | None, negative_key: str) -> str:
        """A sample that a table describes, as a prompt with kohya's options."""
        seed = sample.get("seed", int)
        options = {
            "w": sample.get("width", int),
            "h": sample.get("height", int),
            "s": sample.get(steps_key, int),
            "l": guidance,
            "d": None if seed is None or seed < 0 else seed,
            "n": self.negative_prompt(sample, negative_key, guidance),
        }
        given = (f"--{letter} {value}" for letter, value in options.items() if value is not None)
        return " ".join([sample.get("prompt", str, "").strip(), *given])

    def negative_prompt(self, keys: Keys, key: str, cfg_scale: float | None) -> str | None:
        """None where sampling would not use it."""
        text = keys.get(key, str, "").strip()
        is_used = not self.record.embeds_guidance and (cfg_scale is None or cfg_scale > 1)
        return text if text and is_used else None

    def finish(self, rules: Rules) -> Config:
        """The `Config` of a trainer whose keys have all been read through `Keys`."""
        self.report_unread(rules)
        if self["train_text_encoder"] and "target_layers" in self.settings:
            # Each of these trainers adapts CLIP's feed-forward layers too.
            self.settings["target_layers"] += ("fc1", "fc2")
        self._make_room_for_class_images()
        return self.config()

    def config(self, keeps_typed: bool = False) -> Config:
        """Raises one Error that lists every problem. Settings without effect are reset, or only the untyped ones."""
        self._round_sizes()
        if self.record.without_adapter and not self["training_adapter"]:
            self.put(training_adapter="none")
            if "training_adapter" not in self.overrides:
                self.notes.append(
                    "As in that trainer, there is no training adapter, and without one "
                    f"{self.record.without_adapter}. For nbkit's usual one, pass training_adapter=None, or empty it."
                )
        settings = overridden(_NOT_THEIRS | with_plain_spaces(self.settings), self.overrides)
        for name in ("model", "data", "output"):
            if name not in settings | self.key_of and name not in self.fallbacks:
                self.problems.append(f"The config names no {name}. Add it there, or pass {name}=...")
            # A placeholder lets the other settings be checked as well.
            settings.setdefault(name, self.fallbacks.get(name, "missing"))
        config = self._validated(settings)

        idle = [name for name in idle_settings(config) if name not in self.overrides]
        typed = {name: self.key_of[name] for name in idle if name in self.key_of}
        self.list("No effect with the other settings", [*self.without_effect, *typed.values()])
        self.list("Not found on this machine", self.not_found)
        if self.is_distilled(config.model) and not config.training_adapter:
            self.notes.append(
                "nbkit trains this model under a de-distilling adapter, which keeps its few-step sampling. "
                'For none, pass training_adapter="none".'
            )
        reset = set(idle).difference(typed if keeps_typed else ())
        return Config(**{name: value for name, value in settings.items() if name not in reset})

    def _round_sizes(self) -> None:
        """Other trainers round a size down to one that the model takes, so their configs may hold any."""
        multiple = 8 if self.is_unet else self.record.size_multiple
        for name in ("resolution", "sample_width", "sample_height"):
            if name in self.overrides or not (value := self.settings.get(name)):
                continue
            sides = value if isinstance(value, list) else [value]
            rounded = [side - side % multiple if side > max(multiple, _SMALLEST_SIDE) else side for side in sides]
            if rounded != sides:
                self.settings[name] = rounded if isinstance(value, list) else rounded[0]
                self.notes.append(
                    f"{name} is rounded to {self[name]}, because this model takes multiples of {multiple}."
                )

    def _validated(self, settings: dict[str, Any]) -> Config:
        try:
            config = Config(**settings)
        except Error as error:
            for line in str(error).splitlines():
                key = self.key_of.get(line.split()[0])
                self.problems.append(f"{key}: {line[:200]}" if key else line[:200])
        else:
            leaks = [name for name, value in config if ACCESS_TOKEN.search(str(value))]
            self.problems += [f"{name} would hold an access token, which nbkit must not store." for name in leaks]
        if problems := list(dict.fromkeys(self.problems)):
            more = [f"There are {len(problems) - MOST_PROBLEMS} more."] if len(problems) > MOST_PROBLEMS else []
            raise Error("\n".join(problems[:MOST_PROBLEMS] + more))
        return config
