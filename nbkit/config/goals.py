"""Presets for what a run is to learn. They follow common practice, and have not been tuned on published weights."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Goal:
    # Of the family's usual number.
    steps: float
    # Whether the feed-forward layers are adapted too. They hold more of textures and of faces than attention does.
    adapts_feed_forward: bool
    # Places that the images are unlikely to show, so that the gallery shows whether the model still follows a prompt.
    sample_prompts: tuple[str, ...]


GOALS = {
    "subject": Goal(1, False, ("a photo of {} on a beach", "an oil painting of {} in the snow")),
    "character": Goal(1.5, True, ("a close-up portrait of {}, smiling", "{} riding a bicycle through a city")),
    "style": Goal(2, True, ("{}, a lighthouse on a cliff", "{}, an old man reading in a kitchen")),
}
