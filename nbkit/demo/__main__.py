"""Teach the demo model its subject, with a stop and a resume on the way, and show it before and after."""

import argparse
from collections.abc import Mapping, Sequence
from pathlib import Path

from PIL import Image, ImageDraw, ImageFont

import nbkit
from nbkit import demo
from nbkit.demo.pictures import SUBJECT_PROMPT

COLUMNS = 5
TILE, GAP, HEADING = 128, 8, 30


def labelled_rows(rows: Mapping[str, Sequence[Image.Image]]) -> Image.Image:
    picture = Image.new("RGB", (GAP + COLUMNS * (TILE + GAP), GAP + len(rows) * (HEADING + TILE)), "white")
    for row, (label, images) in enumerate(rows.items()):
        top = row * (HEADING + TILE)
        ImageDraw.Draw(picture).text((GAP, top + GAP), label, "black", ImageFont.load_default(16))
        for column, image in enumerate(images[:COLUMNS]):
            tile = image.resize((TILE, TILE), Image.Resampling.LANCZOS)
            picture.paste(tile, (GAP + column * (TILE + GAP), top + HEADING))
    return picture


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m nbkit.demo", description=__doc__)
    parser.add_argument("output", nargs="?", type=Path, default=Path("runs/before-and-after"), help="the run folder")
    output = parser.parse_args().output
    config = nbkit.Config(model=demo.NAME, data=demo.NAME, output=output, sample_prompts=(SUBJECT_PROMPT,) * COLUMNS)

    nbkit.Trainer(config).run(steps=demo.DEFAULTS["steps"] // 2)
    print("\nStopped. A new trainer now finds the run, as it would after a disconnect.\n")
    trainer = nbkit.Trainer(config)
    trainer.run()
    trainer.export()

    gallery, last = trainer.gallery, trainer.global_step
    rows = {
        "Training images": [example.image for example in nbkit.read_data(config).examples],
        f'"{SUBJECT_PROMPT}" before training': [sample.image for sample in gallery if sample.step == 0],
        f"The same prompt and seeds after {last} steps": [sample.image for sample in gallery if sample.step == last],
    }
    labelled_rows(rows).save(output / "before-and-after.png")
    print(f"See {output / 'before-and-after.png'}")


if __name__ == "__main__":
    try:
        main()
    except nbkit.Error as error:
        raise SystemExit(f"nbkit: {error}") from None
