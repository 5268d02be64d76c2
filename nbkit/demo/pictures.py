"""Every picture that the demo uses, drawn by code."""

import math
from random import Random

from PIL import Image, ImageDraw

Colour = tuple[int, int, int]

SIZE = 64
COLOURS: dict[str, Colour] = {
    "red": (220, 40, 40),
    "orange": (245, 140, 30),
    "yellow": (245, 215, 40),
    "green": (40, 170, 70),
    "blue": (40, 90, 220),
    "purple": (150, 60, 190),
}
BACKGROUNDS: dict[str, Colour] = {"white": (245, 245, 245), "black": (25, 25, 30)}
SHAPES = ("circle", "square", "triangle", "cross")
SUBJECT_PROMPT = "a sks mushroom"
CONFETTI_PROMPT = "confetti"

# Pillow draws without antialiasing, so pictures are drawn large and then reduced.
_CANVAS = 4 * SIZE


def shape(name: str, colour: Colour, background: Colour, random: Random) -> Image.Image:
    """One shape near the middle, as the demo model learned them."""
    image = Image.new("RGB", (_CANVAS, _CANVAS), background)
    x, y = (random.uniform(0.42, 0.58) * _CANVAS for _ in range(2))
    _draw_shape(image, name, colour, x, y, radius=random.uniform(0.27, 0.37) * _CANVAS)
    return image.reduce(_CANVAS // SIZE)


def confetti(random: Random) -> Image.Image:
    """Much random detail, as photos have. A plain shape samples as well in 4 steps as in 25; this does not."""
    image = Image.new("RGB", (_CANVAS, _CANVAS), BACKGROUNDS["white"])
    for _ in range(36):
        x, y = (random.random() * _CANVAS for _ in range(2))
        _draw_shape(image, "circle", random.choice(list(COLOURS.values())), x, y, radius=0.05 * _CANVAS)
    return image.reduce(_CANVAS // SIZE)


def clutter(random: Random) -> Image.Image:
    """Shapes of any colour and size, so that the autoencoder also copes with new subjects."""

    def any_colour() -> Colour:
        red, green, blue = random.randbytes(3)
        return red, green, blue

    image = Image.new("RGB", (_CANVAS, _CANVAS), random.choice([any_colour(), *BACKGROUNDS.values()]))
    radii = [0.04 + 0.4 * random.random() ** 2 for _ in range(random.randint(2, 12))]
    for radius in sorted(radii, reverse=True):
        x, y = (random.uniform(0.1, 0.9) * _CANVAS for _ in range(2))
        colour = BACKGROUNDS["white"] if random.random() < 0.15 else any_colour()
        _draw_shape(image, random.choice(SHAPES), colour, x, y, radius * _CANVAS)
    return image.reduce(_CANVAS // SIZE)


def subject(number: int, size: int = 512) -> Image.Image:
    """A spotted mushroom on grass. Each number gives another position and scale."""
    random = Random(number)
    x, y = (random.uniform(0.46, 0.54) * size for _ in range(2))
    unit = random.uniform(0.35, 0.40) * size

    def box(left: float, top: float, right: float, bottom: float) -> tuple[float, ...]:
        return x + left * unit, y + top * unit, x + right * unit, y + bottom * unit

    image = Image.new("RGB", (size, size), BACKGROUNDS["white"])
    draw = ImageDraw.Draw(image)
    draw.ellipse(box(-0.95, 0.7, 0.95, 1.1), fill=(70, 160, 70))
    draw.rounded_rectangle(box(-0.3, -0.1, 0.3, 0.9), radius=0.15 * unit, fill=(215, 170, 110))
    draw.pieslice(box(-1.05, -1, 1.05, 1.1), 180, 360, fill=(205, 45, 45))
    for across, down in [(-0.55, -0.27), (0, -0.62), (0.55, -0.27)]:
        draw.ellipse(box(across - 0.19, down - 0.19, across + 0.19, down + 0.19), fill=BACKGROUNDS["white"])
    return image


def _draw_shape(image: Image.Image, name: str, colour: Colour, x: float, y: float, radius: float) -> None:
    draw = ImageDraw.Draw(image)
    if name == "circle":
        draw.ellipse((x - radius, y - radius, x + radius, y + radius), fill=colour)
    elif name == "square":
        draw.regular_polygon((x, y, 0.85 * math.sqrt(2) * radius), 4, fill=colour)
    elif name == "triangle":
        draw.polygon([(x, y - radius), (x + radius, y + radius), (x - radius, y + radius)], fill=colour)
    else:
        for wide, high in [(radius, radius / 3), (radius / 3, radius)]:
            draw.rectangle((x - wide, y - high, x + wide, y + high), fill=colour)
