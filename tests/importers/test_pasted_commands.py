"""Commands of the kinds that crash elsewhere, from the text to the export."""

from pathlib import Path

import pytest

import nbkit
from nbkit.storage.checksummed import read_verified
from tests.support.autocast import cuda_autocast_rules
from tests.support.checks import (
    checkpoints_in,
    difference,
    has_learned,
    regenerate,
    same_bits,
    stock_pipeline_with_export,
    straight_and_resumed,
)

PRODIGY = "--optimizer prodigy --learning_rate 1"
PRIOR = "--with_prior_preservation --class_prompt toy --class_data_dir toys --num_class_images 2"
MEMORY = "--use_8bit_adam --gradient_checkpointing --enable_xformers_memory_efficient_attention"
COMMANDS = {
    "train_dreambooth_lora.py --mixed_precision fp16": "sd1",
    f"train_dreambooth_lora_sdxl.py --mixed_precision fp16 --train_text_encoder {PRODIGY} {PRIOR}": "sdxl",
    f"train_dreambooth_lora_flux.py --mixed_precision bf16 --train_text_encoder {PRODIGY}": "flux-dev",
    f"train_dreambooth_lora_sdxl_advanced.py --mixed_precision fp16 --train_text_encoder_ti {PRODIGY} {PRIOR}": "sdxl",
    "train_text_to_image.py --mixed_precision bf16 --use_ema --random_flip --gradient_checkpointing": "sd1",
    f"train_text_to_image_lora_sdxl.py --mixed_precision fp16 --lr_scheduler cosine {MEMORY}": "sdxl",
    f"train_lcm_distill_lora_sdxl.py --mixed_precision fp16 --loss_type huber {MEMORY}": "sdxl",
}


@pytest.mark.slow
@pytest.mark.parametrize("command", COMMANDS, ids=lambda command: command.split(".")[0])
def test_it_trains_validates_resumes_and_exports(model, photos, tmp_path, monkeypatch, command):
    monkeypatch.chdir(tmp_path)
    small = {"steps": 3, "batch_size": 2, "resolution": 32, "sample_steps": 2, "samples_per_prompt": 1}
    small |= {"sample_prompts": "a TOK toy"}
    config = nbkit.Config.from_command(
        f"accelerate launch {command}", model=model(COMMANDS[command]), data=photos, prompt="a TOK toy", **small
    )
    with cuda_autocast_rules():
        straight, resumed = straight_and_resumed(config, stop_at=1)
    assert same_bits(resumed.weights(), straight.weights())
    at_the_stop = read_verified(checkpoints_in(Path(config.output))[0])[0]
    assert not same_bits(resumed.weights(), {name: at_the_stop[f"weights/{name}"] for name in resumed.weights()})
    assert has_learned(resumed)
    sample = resumed.gallery[-1]
    assert sample.step == 3
    pipeline = stock_pipeline_with_export(resumed)
    if config.adapter != "none":
        # Colab's torch draws other noise from a seed in 16 bits than in 32.
        pipeline.to(dtype=resumed.plan.compute)
    assert difference(regenerate(pipeline, sample), sample.image).mean() < 3
