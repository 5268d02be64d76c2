"""The limits on settings, those that cannot work together, and the message for each mistake.

The schema calls these, so they take a `Config` without naming its class.
"""

import reprlib
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from pydantic import BaseModel, ValidationError

from nbkit.errors import Error, suggestion

MOST_IMAGES_A_STEP = 65_536
# Of any text and any list, and of the gallery's prompts.
MOST_CHARACTERS, MOST_ITEMS, MOST_PROMPTS = 20_000, 10_000, 1000
# A number that sizes nothing, such as an interval that stands for "never", only has to fit in 64 bits.
_LARGEST = 2**63

_REMEDIES = dict.fromkeys(("int_parsing", "int_from_float"), "Give a whole number")
_REMEDIES["float_parsing"] = "Give a number, such as 0.5 or 1e-4"
_BRIEF = reprlib.Repr()
# Long enough for a token to be seen whole, and masked.
_BRIEF.maxstring, _BRIEF.maxlevel = 200, 1


class SettingsError(Error):
    def __init__(self, problems: list[tuple[str, str]]) -> None:
        """`problems` holds (setting, message) pairs."""
        super().__init__("\n".join(message for _, message in problems))
        self.problems = problems

    def __reduce__(self) -> tuple[Any, ...]:
        return SettingsError, (self.problems,)


def check_sizes(settings: Iterable[tuple[str, object]]) -> None:
    if problems := [(name, fault) for name, value in settings if (fault := _too_large(name, value))]:
        raise SettingsError(problems)


def _too_large(name: str, value: object, depth: int = 0) -> str | None:
    """What is wrong with a value that would be slow even to check or to quote."""
    if isinstance(value, str) and len(value) > MOST_CHARACTERS:
        return f"{name} has a text of {len(value):,} characters, and the limit is {MOST_CHARACTERS:,}. Shorten it."
    if isinstance(value, int) and abs(value) > _LARGEST:
        return f"{name} is too large a number. Give a smaller one."
    if isinstance(value, BaseModel | dict):
        value = [*dict(value).values()]
    # The deepest values are those of a concept, in its list.
    if not isinstance(value, list | tuple) or depth > 1:
        return None
    if len(value) > (most := MOST_PROMPTS if name == "sample_prompts" else MOST_ITEMS):
        return f"{name} has {len(value):,} items, and the limit is {most:,}. Give fewer."
    return next(filter(None, (_too_large(name, each, depth + 1) for each in value)), None)


def check_conflicts(config: Any) -> None:
    if problems := list(_conflicts(config)):
        raise SettingsError(problems)


def _conflicts(config: Any) -> Iterator[tuple[str, str]]:
    """Settings that cannot work together on any model, as (setting to change, message)."""
    if config.is_full_fine_tune:
        remedy = 'or set adapter to "lora".'
        if config.base_weights in ("fp8", "nf4"):
            yield (
                "base_weights",
                f'A full fine-tune cannot change weights stored in {config.base_weights}. Use "full", {remedy}',
            )
        if config.placeholders:
            yield (
                "placeholders",
                f"New tokens go beside an adapter, and a full fine-tune has none. Drop placeholders, {remedy}",
            )
        if config.lcm:
            yield "lcm", f"LCM distillation needs the unchanged model as its teacher. Turn lcm off, {remedy}"
        if config.slider:
            yield "slider", f"A slider moves with an adapter's strength. Drop slider, {remedy}"
    if len(chosen := [name for name in ("lcm", "slider", "objective") if getattr(config, name)]) > 1:
        yield chosen[1], f"{chosen[0]} and {chosen[1]} both say what the run learns. Give one."
    if config.lcm or config.slider:
        teaches = "LCM distillation teaches speed" if config.lcm else "A slider teaches a direction"
        for name in ("train_text_encoder", "placeholders", "class_prompt"):
            if getattr(config, name):
                yield name, f"{teaches} and no subject, so it cannot use {name}. Train two runs."
    sources = 1 if isinstance(config.data, str) else len(config.data)
    if not isinstance(config.repeats, int) and len(config.repeats) != sources:
        yield (
            "repeats",
            f"repeats has {len(config.repeats)} numbers, and data has {sources}. Give one for each, or one for all.",
        )
    if (images := (config.batch_size or 1) * config.accumulation) > MOST_IMAGES_A_STEP:
        yield (
            "accumulation",
            f"batch_size x accumulation is {images:,} images a step. Lower it to {MOST_IMAGES_A_STEP:,} or less.",
        )
    in_data = {config.data} if isinstance(config.data, str) else set(config.data)
    for location, count in Counter(concept.data for concept in config.concepts).items():
        if location not in in_data:
            yield "concepts", f"concepts has settings for {location}, which is not in data. Add it, or drop them."
        elif count > 1:
            yield "concepts", f"concepts names {location} twice. Give each source once."
    if config.branch_from and config.start_from:
        yield "start_from", "branch_from and start_from both say where the run starts. Give one."
    if len(set(config.placeholders)) < len(config.placeholders):
        yield "placeholders", "placeholders names a word twice. Give each once."


def explained(error: ValidationError, helps: Mapping[str, str], of_concept: Iterable[str]) -> SettingsError:
    """One message for each wrong setting. `helps` has every setting's help, and `of_concept` a concept's settings."""
    # One bad item also fails its whole list, and fails as "not one value". The complaint about the item is of use.
    problems = sorted(
        error.errors(), key=lambda each: isinstance(each["input"], list | tuple) and each["type"].endswith("_type")
    )
    messages: dict[str, str] = {}
    for problem in problems:
        if (name := str(problem["loc"][0])) not in messages:
            messages[name] = _explain(problem, helps, of_concept)
    return SettingsError(list(messages.items()))


def _explain(problem: Mapping[str, Any], helps: Mapping[str, str], of_concept: Iterable[str]) -> str:
    name = str(problem["loc"][0])
    if name == "concepts" and len(problem["loc"]) > 2:
        key = str(problem["loc"][2])
        if problem["type"] == "extra_forbidden":
            return f"A concept has no setting called {key!r}. Its settings are: {', '.join(of_concept)}."
        if problem["type"] == "missing":
            return "concepts has a table without data. Name each one's source."
        name = f"concepts: {key}"
    if problem["type"] == "extra_forbidden":
        return f"There is no setting called {name!r}." + (
            suggestion(name, helps) or f" The settings are: {', '.join(helps)}."
        )
    if problem["type"] == "missing":
        return f"The setting {name} is required. {helps[name]}"
    remedy = _REMEDIES.get(problem["type"]) or problem["msg"].replace("Input should", "It should")
    remedy = remedy.replace("Value error, w", "W")
    shown = _BRIEF.repr(problem["input"])
    if name in ("resolution", "repeats") and "," in shown:
        remedy += f". For several, give a list, or --{name} once for each"
    return f"{name} cannot be {shown}. {remedy}."
