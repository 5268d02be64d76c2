"""What the scripts' flags and defaults become."""

import subprocess
import sys

import pytest

from nbkit import Config, Error
from nbkit.config.schema import idle_settings
from nbkit.families import FAMILIES
from tests.support.checks import assert_has

SCRIPTS = {script.name: script for facts in FAMILIES for script in facts.other_trainers.diffusers}
FULL, SD, SDXL, FLUX = "dreambooth", "dreambooth_lora", "dreambooth_lora_sdxl", "dreambooth_lora_flux"
ADVANCED, CAPTIONED = "dreambooth_lora_sdxl_advanced", "text_to_image"
LCM, SHARDS = "lcm_distill_lora_sdxl", "lcm_distill_lora_sd_wds"
KLEIN, Z_IMAGE, KREA = "dreambooth_lora_flux2_klein", "dreambooth_lora_z_image", "dreambooth_lora_krea2"


def read(script, flags="", launcher="python", **overrides):
    return Config.from_command(f"{launcher} train_{script}.py {flags}", **{"model": "m", "data": "d"} | overrides)


def refusal(*arguments, **overrides):
    with pytest.raises(Error) as caught:
        read(*arguments, **overrides)
    return str(caught.value)


def test_a_whole_command(capsys):
    config = Config.from_command(
        """
        accelerate launch train_text_to_image_lora.py --pretrained_model_name_or_path=org/base \\
          --train_data_dir=birds --random_flip --rank=8 --num_train_epochs=3 --lr_scheduler=cosine \\
          --allow_tf32 --dataloader_num_workers=2 --variant=fp16 --push_to_hub --validation_prompt="a wren"
        """
    )
    assert config == Config(
        variant="fp16",
        preservation=0,
        held_out=0,
        folder_repeats=False,
        masks="none",
        model="org/base",
        data="birds",
        output="sd-model-finetuned-lora",
        resolution=512,
        crop="random",
        flip=True,
        rank=8,
        target_layers=("to_q", "to_k", "to_v", "to_out.0"),
        epochs=3,
        batch_size=16,
        learning_rate=1e-4,
        lr_schedule="cosine",
        lr_warmup_steps=500,
        sample_prompts="a wren",
        samples_per_prompt=4,
        sample_epochs=1,
        trackers="tensorboard",
    )
    assert capsys.readouterr().out.splitlines() == [
        "Not needed here: --allow_tf32, --dataloader_num_workers.",
        "nbkit does not upload to the Hub until you call trainer.push(name), and keeps no token. "
        "Ignored: --push_to_hub.",
    ]


@pytest.mark.parametrize(
    ("script", "flags", "expected"),
    [
        (FULL, "", {"adapter": "none", "learning_rate": 5e-6, "epochs": 1, "sample_every": None}),
        (FULL, "--offset_noise --validation_prompt=a", {"noise_offset": 0.1, "sample_every": 100}),
        (SD, "", {"learning_rate": 5e-4, "rank": 4, "precision": "auto", "gradient_checkpointing": None}),
        (SD, "--mixed_precision=no --gradient_checkpointing", {"precision": "fp32", "gradient_checkpointing": True}),
        (SD, "--max_train_steps=9 --num_train_epochs=2", {"steps": 9, "epochs": None}),
        (SD, "--rank=2 --rank=32 --use_8bit_adam", {"rank": 32, "alpha": None, "optimizer": "adamw8bit"}),
        (SD, "--enable_xformers --report_to=all", {"attention": "xformers", "trackers": ("tensorboard", "wandb")}),
        (SD, "--class_prompt=toy --num_class_images=5", {"class_prompt": None, "class_images": 100}),
        (SD, "--with_prior --class_prompt=toy --num_class_images=5", {"class_prompt": "toy", "class_images": 5}),
        (SDXL, "--use_dora --snr_gamma=5", {"adapter": "dora", "min_snr_gamma": 5, "resolution": 1024}),
        (SDXL, "--train_text_encoder", {"text_encoder_lr": 5e-6, "text_encoder_weight_decay": 1e-3}),
        (SDXL, '--optimizer=prodigy --prodigy_decouple=""', {"prodigy_decouple": False}),
        (FLUX, "--rank=16", {"alpha": 4, "train_guidance": 3.5, "timestep_weighting": "uniform"}),
        (FLUX, '--lora_layers="attn.to_k, attn.to_q"', {"target_layers": ("attn.to_k", "attn.to_q")}),
        (
            SDXL,
            "--pretrained_vae=org/vae --revision=v2 --variant=fp16",
            {"vae": "org/vae", "revision": "v2", "variant": "fp16"},
        ),
        (
            ADVANCED,
            "--clip_skip=1 --image_column=jpg --dataset_config_name=big",
            {"clip_skip": 3, "image_column": "jpg", "data_subset": "big"},
        ),
        (
            "text_to_image_sdxl",
            "--proportion_empty=0.1 --image_column=image",
            {"caption_dropout": 0.1, "image_column": None},
        ),
        (ADVANCED, "--use_blora", {"target_blocks": ("up_blocks.0.attentions.0", "up_blocks.0.attentions.1")}),
        (ADVANCED, "--lora_unet_blocks=unet.mid_block", {"target_blocks": ("mid_block",)}),
        (ADVANCED, "--train_text_encoder --train_text_encoder_frac=.2", {"text_encoder_fraction": 0.2}),
        (
            ADVANCED,
            '--train_text_encoder_ti --token_abstraction="A, B" --train_text_encoder_frac=.2 --num_new_tokens=3',
            {"placeholders": ("A", "B"), "text_encoder_fraction": 0.5, "tokens_per_placeholder": 3},
        ),
        (CAPTIONED, '--use_ema --validation_prompts "a b" c', {"ema": True, "sample_prompts": ("a b", "c")}),
        (CAPTIONED, "--report_to=wandb", {"tracker_project": "text2image-fine-tune", "caption_column": None}),
        (SD, "", {"checkpoint_every": None}),
        (SD, "--checkpointing_steps=500", {"checkpoint_every": 500}),
        (KLEIN, "--rank=8", {"alpha": 4, "timestep_shift": 1, "timestep_weighting": "uniform", "train_guidance": 1}),
        (KLEIN, "--use_aspect_ratio_buckets --caption_dropout=.1", {"crop": "bucket", "caption_dropout": 0.1}),
        (KLEIN, "--text_encoder_out_layers 9 18 27 --final_validation_prompt=a", {"sample_prompts": ("a",)}),
        (Z_IMAGE, "", {"timestep_shift": 6, "target_layers": ("to_q", "to_k", "to_v", "to_out.0")}),
        (KREA, "", {"rank": 32, "alpha": 32, "learning_rate": 3e-4, "timestep_shift": 1, "sample_steps": None}),
        (KREA, "--validation_model_path=a/b", {"sample_model": "a/b", "sample_steps": 8, "sample_guidance": 0}),
        (LCM, "--w_max=9", {"lcm": True, "lcm_guidance_min": 4, "lcm_guidance_max": 10, "lcm_loss": "l2"}),
        (LCM, "--lora_rank=8 --num_ddim_timesteps=20", {"rank": 8, "alpha": 64, "lcm_teacher_steps": 20}),
        (SHARDS, "--train_shards_path_or_url='pipe:x' --scale_lr", {"lcm_guidance_min": 6, "learning_rate": 1e-4}),
    ],
)
def test_flags_and_defaults(script, flags, expected):
    assert_has(read(script, flags), **expected)


@pytest.mark.parametrize(
    ("script", "flags", "expected", "note"),
    [
        (SD, "--lr_warmup_steps=50", {"lr_warmup_steps": 0}, "ignored with the constant schedule"),
        (SD, "--scale_lr --learning_rate=1 --gradient_acc=2", {"learning_rate": 8}, "makes learning_rate 8"),
        (SDXL, "--optimizer=Prodigy --use_8bit_adam", {"optimizer": "prodigy"}, "--use_8bit_adam is ignored"),
        (SDXL, "--optimizer=prodigy --prodigy_decouple=False", {"prodigy_decouple": False}, "as you wrote"),
        (SDXL, "--text_encoder_lr=1", {"text_encoder_lr": 1}, "No effect with the other settings: --text_encoder_lr"),
        (FLUX, "--max_sequence_length=512", {}, "bilinearly"),
        (KLEIN, "", {}, "layers 10, 20 and 30"),
        ("dreambooth_flux", "", {"adapter": "none"}, "77 tokens"),
        ("text_to_image_sdxl", "--lr_scheduler=linear --gradient_acc=2", {"accumulation": 2}, "stretches"),
    ],
)
def test_surprises_are_noted(script, flags, expected, note, capsys):
    assert_has(read(script, flags), **expected)
    assert note in capsys.readouterr().out


def test_z_image_turbo_has_its_own_shift_and_keeps_its_training_adapter(capsys):
    assert_has(read(Z_IMAGE, model="Tongyi-MAI/Z-Image-Turbo"), timestep_shift=3, training_adapter=None)
    assert "de-distilling adapter" in capsys.readouterr().out


@pytest.mark.parametrize(
    "flags", ["--cond_image_column=cond_image", "--cond_image_column=file_name --image_column=output"]
)
def test_an_edit_starts_from_a_column_that_nbkit_reads(flags):
    assert read(f"{KLEIN}_img2img", flags).references is None


@pytest.mark.parametrize("flags", ["", "--cond_image_column=sketch", "--cond_image_column=file_name"])
def test_any_other_edit_needs_a_folder_of_references(flags):
    assert "references=" in refusal(f"{KLEIN}_img2img", flags)
    assert read(f"{KLEIN}_img2img", flags, references="before").references == "before"


def test_captions_that_the_script_would_pass_over_are_noted(photos, capsys):
    read(SD, "--instance_prompt=toy", data=photos)
    assert "prefers the captions" in capsys.readouterr().out


@pytest.mark.parametrize("name", SCRIPTS)
def test_no_flag_is_dropped_silently(name, capsys):
    script = name.removeprefix("train_").removesuffix(".py")
    needed = {"references": "r"} if "img2img" in script else {}
    plain = read(script, **needed)
    assert idle_settings(plain) == []
    overridden = {"pretrained_model_name_or_path", "pretrained_teacher_model"}
    overridden |= {"instance_data_dir", "train_data_dir", "dataset_name"}
    assert len(SCRIPTS[name].defaults) > 30
    for flag, default in SCRIPTS[name].defaults.items():
        value = "" if default is False else {bool: "=False", float: "=0.37"}.get(type(default), "=7")
        capsys.readouterr()
        try:
            config = read(script, f"--{flag}{value}", **needed)
        except Error as error:
            assert f"--{flag}" in str(error)
        else:
            assert config != plain or f"--{flag}" in capsys.readouterr().out or flag in overridden, flag


@pytest.mark.parametrize(
    "launcher", ["accelerate launch --multi_gpu --num_processes 3", "torchrun --nproc-per-node=3 --nnodes 1"]
)
def test_processes_multiply_the_accumulation(launcher, capsys):
    flags = "--gradient_accumulation_steps=2 --train_batch_size=1 --scale_lr --learning_rate=1"
    assert_has(read(SD, flags, launcher), accumulation=6, learning_rate=6)
    assert "3 processes" in capsys.readouterr().out
    assert read(SD, flags, launcher, accumulation=5).accumulation == 5


def test_the_scripts_precision_outranks_the_launchers():
    assert read(SD, "--mixed_precision=bf16", "accelerate launch --mixed_precision fp16").precision == "bf16"


@pytest.mark.parametrize(
    ("flags", "overrides", "expected"),
    [
        ("--max_train_steps=many", {"steps": 3}, {"steps": 3, "epochs": None}),
        ("--max_train_steps=9", {"epochs": 2}, {"steps": None, "epochs": 2}),
        ("--scale_lr", {"learning_rate": 0.5}, {"learning_rate": 0.5}),
        ("--report_to=comet_ml", {"trackers": ()}, {"trackers": ()}),
        ("--num_class_images=5", {"class_prompt": "toy"}, {"class_images": 5}),
        ("", {"adapter": "none"}, {"rank": 16, "target_layers": None}),
        ("", {"lr_schedule": "cosine"}, {"lr_warmup_steps": 0}),
    ],
)
def test_overrides_win(flags, overrides, expected):
    assert_has(read(SD, flags, **overrides), **expected)


def test_overrides_are_validated():
    assert "Did you mean 'steps'" in refusal(SD, step=3)
    assert refusal(SD, "--rank=4", rank=0).startswith("rank cannot be 0")


def test_every_problem_is_reported_at_once_by_its_flag():
    flags = "--clip_skip=20 --train_batch_size=0 --seed=one --rnak=4 --do_edm --with_prior --w_min=1"
    with pytest.raises(Error) as caught:
        Config.from_command(f"python train_{ADVANCED}.py {flags} --instance_data_dir=a --dataset_name=b")
    expected = ["--clip_skip", "--train_batch_size", "--seed", "'--rank'", "EDM", "--class_prompt", "--w_min"]
    expected += ["both name the images", "Add --pretrained_model_name_or_path"]
    assert [part for part in expected if part not in str(caught.value)] == []
    assert len(str(caught.value).splitlines()) == len(expected)


def test_shards_are_refused_without_other_data():
    with pytest.raises(Error, match=r"--train_shards_path_or_url .* pass data="):
        Config.from_command(f"python train_{SHARDS}.py --pretrained_teacher_model=m --train_shards_path_or_url=a.tar")


@pytest.mark.parametrize("script", ["dreambooth_lora_sd3", "dreambooth_flax", "lcm_distill_sd_wds"])
def test_other_scripts_are_refused_by_name(script):
    assert f"train_{script}.py" in refusal(script)


@pytest.mark.parametrize(
    ("target", "step"),
    [
        ("latest", None),
        ("checkpoint-30", 30),
        ("30", 30),
        ("old/checkpoint-30/", 30),
        ("step-000030-save-2-turn-17.safetensors", 30),
    ],
)
def test_resuming_an_nbkit_run(target, step, tmp_path):
    config = read(SD, f"--resume_from_checkpoint={target}", output=tmp_path / "run")
    assert (config.back_to_step, config.start_from) == (step, None)


@pytest.mark.parametrize(("target", "step"), [("latest", 100), ("checkpoint-90", 90), ("moved/checkpoint-90", 90)])
def test_resuming_a_diffusers_run(target, step, tmp_path, capsys):
    for name in ("checkpoint-90", "checkpoint-100", "checkpoint-best"):
        (tmp_path / name).mkdir()
    flags = f"--output_dir=elsewhere --resume_from_checkpoint={target}"
    config = read(SD, flags, output=tmp_path)
    assert (config.back_to_step, config.start_from) == (None, str(tmp_path / f"checkpoint-{step}"))
    assert "optimizer state and step count do not carry over" in capsys.readouterr().out
    assert "full fine-tune" in refusal(FULL, flags, output=tmp_path)


def test_resuming_from_a_path_outside_the_output(tmp_path):
    flag = f"--resume_from_checkpoint='{tmp_path}'"
    assert "--resume_from_checkpoint names neither" in refusal(SD, flag)
    assert read(SD, flag, back_to_step=5).back_to_step == 5
    (tmp_path / "pytorch_lora_weights.safetensors").touch()
    assert read(SD, flag).start_from == str(tmp_path)


def test_plain_flags_load_no_importer_and_a_command_no_torch():
    program = """
import sys, nbkit.__main__
assert nbkit.__main__.main(["train", "--model", "m", "--data", "d", "--output", "o", "--rank", "0"]) == 1
assert "nbkit.importers" not in sys.modules
nbkit.Config.from_command("python train_dreambooth.py", model="m", data="d")
assert "torch" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", program], check=True)
