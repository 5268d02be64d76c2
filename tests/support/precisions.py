"""One run in several precisions."""

import shutil

import nbkit


def trainers_after_two_steps(config, *precisions):
    """In fp32, and then in each of these. All have the same weights, at which both LoRA matrices get gradients."""
    (fp32 := nbkit.Trainer(config)).run(steps=2)
    folders = {name: shutil.copytree(config.output, f"{config.output}-{name}") for name in precisions}
    return fp32, *(nbkit.Trainer(config.replace(output=folder, precision=name)) for name, folder in folders.items())
