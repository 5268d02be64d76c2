"""The configs of sd-scripts, the kohya_ss GUI, ai-toolkit and OneTrainer mean the same run."""

import hashlib
import json
import math
from dataclasses import replace
from pathlib import Path

import pytest
from PIL import Image

import nbkit
from nbkit import Config, Error
from nbkit.__main__ import main
from nbkit.families import FAMILIES
from nbkit.families import other_trainers as known
from tests.support.checks import assert_has

TRAINING = """
[model]
pretrained_model_name_or_path = "demo"
[network]
network_module = "networks.lora"
network_dim = 8
[run]
output_dir = "out"
output_name = "toy"
dataset_config = "/content/elsewhere/sets.toml"
sample_prompts = "prompts.txt"
max_train_epochs = 3
max_train_steps = 999
learning_rate = 1e-3
unet_lr = 2e-4
lr_scheduler = "cosine"
lr_warmup_steps = 0.1
xformers = true
"""
SETS = """
[general]
resolution = 512
caption_extension = ".txt"
[[datasets]]
batch_size = 2
  [[datasets.subsets]]
  image_dir = "toys"
  num_repeats = 5
  shuffle_caption = true
  [[datasets.subsets]]
  image_dir = "hats"
  class_tokens = "zwx hat"
"""
GUI = {
    "LoRA_type": "Standard",
    "pretrained_model_name_or_path": "demo",
    "train_data_dir": "img",
    "output_dir": "out",
    "max_resolution": "512,512",
    "optimizer": "AdamW8bit",
    "epoch": 3,
    "train_batch_size": "4",
    "max_train_steps": 0,
    "network_dim": 16,
    "network_alpha": 4,
    "conv_dim": 1,
    "learning_rate": 1e-3,
    "unet_lr": 1e-4,
    "text_encoder_lr": 0,
    "lr_scheduler": "linear",
    "lr_warmup": 10,
    "seed": "",
}
JOB = """
job: extension
config:
  name: toy
  process:
    - type: sd_trainer
      training_folder: out
      trigger_word: 007
      model: {name_or_path: demo, arch: ARCH, quantize: true}
      network: {type: lora, linear: 8, linear_alpha: 2}
      datasets:
        - {folder_path: toys, resolution: [512, 768]}
      train: {steps: 600, gradient_accumulation_steps: 2, lr: 1e-4}
      sample:
        guidance_scale: 4
        samples:
          - {prompt: a toy, guidance_scale: 3}
"""
FLUX_JOB = JOB.replace("ARCH", "flux")
ONETRAINER = {
    "base_model_name": "demo",
    "model_type": "STABLE_DIFFUSION_15",
    "training_method": "LORA",
    "output_model_destination": "out/toy.safetensors",
    "concepts": [{"path": "toys", "balancing": 3}, {"path": "hats", "enabled": False}],
    "epochs": 10,
    "batch_size": 2,
    "learning_rate": 3e-4,
    "text_encoder": {"train": False},
    "layer_filter": "attn2",
}
COMMAND = (
    "accelerate launch train_network.py --pretrained_model_name_or_path demo --train_data_dir img --output_dir out"
)
MUSUBI, RANGE = COMMAND.replace("train_network", "zimage_train_network"), "--min_timestep 100 --max_timestep 700"
ANNEALED = f"{COMMAND} --learning_rate 1e-4 --max_train_steps 400 --lr_scheduler_type CosineAnnealingLR"
ANNEALED += " --lr_scheduler_args"
BARE = 'pretrained_model_name_or_path = "demo"\ntrain_data_dir = "img"\noutput_dir = "out"\n'
DREAMBOOTH_TAB = {
    "pretrained_model_name_or_path": "demo",
    "train_data_dir": "img",
    "output_dir": "out",
    "max_resolution": "512,512",
    "epoch": 3,
    "train_batch_size": 4,
    "learning_rate": 1e-5,
    "learning_rate_te": 1e-6,
}
FINETUNE_TAB = {"train_data_dir": "", "image_folder": "toys", "dataset_repeats": "8", "batch_size": "1"}


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for folder, count in {"toys": 3, "hats": 2, "img/10_sks toy": 3, "img/2_zwx hat": 2, "reg/1_toy": 1}.items():
        Path(folder).mkdir(parents=True)
        for number in range(count):
            Image.new("RGB", (64, 64), (40 * number, len(folder), count)).save(f"{folder}/{number}.png")
    Path("sets.toml").write_text(SETS)
    Path("prompts.txt").write_text("# A comment\nsks toy --w 64 --l 3\n\nzwx hat\n")


def read(content, name="config.toml", **overrides):
    Path(name).write_text(content if isinstance(content, str) else json.dumps(content))
    return Config.from_file(name, **overrides)


def refusal(*arguments, **overrides):
    with pytest.raises(Error) as caught:
        read(*arguments, **overrides)
    return str(caught.value)


def test_a_kohya_toml_with_its_data_set_and_prompts(capsys):
    config = read(TRAINING)
    # 3 x 5 + 2 images make 9 batches of 2.
    assert_has(config, steps=27, batch_size=2, data=("toys", "hats"), repeats=(5, 1), output="out/toy", held_out=0)
    assert_has(config, rank=8, alpha=1, learning_rate=2e-4, text_encoder_lr=1e-3, lr_warmup_steps=2)
    assert_has(config, train_text_encoder=True, sample_prompts=("sks toy --w 64 --l 3", "zwx hat"))
    assert [(each.shuffle_tags, each.prompt) for each in config.concepts] == [(True, None), (False, "zwx hat")]
    assert {"attn1.to_q", "ff.net.2", "proj_in"} < set(config.target_layers) and "conv1" not in config.target_layers
    notes = capsys.readouterr().out
    assert "Not needed here: xformers." in notes and "No effect with the other settings: max_train_steps." in notes


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("", {"steps": 1600, "rank": 4, "alpha": 1, "crop": "center"}),
        ("--max_train_epochs 2 --train_batch_size 4 --gradient_accumulation_steps 2", {"steps": 10}),
        ("--resolution 500", {"resolution": 496}),
        ("--network_train_unet_only --optimizer_type Prodigy", {"train_text_encoder": False, "weight_decay": 0}),
        ("--network_module lycoris.kohya --network_args algo=lokr factor=4", {"adapter": "lokr", "lokr_factor": 4}),
    ],
)
def test_an_sd_scripts_command(flags, expected):
    assert_has(config := Config.from_command(f"{COMMAND} {flags}"), **expected)
    assert read(f"{COMMAND} {flags}", "train.sh") == config


@pytest.mark.parametrize(
    ("flags", "steps"), [("", 4), ("--enable_bucket", 5), ("--enable_bucket --bucket_no_upscale", 6)]
)
def test_each_of_kohyas_buckets_ends_with_a_smaller_batch(flags, steps):
    Image.new("RGB", (64, 128)).save("img/10_sks toy/0.png")
    Image.new("RGB", (128, 128)).save("img/10_sks toy/1.png")
    # 34 images in one bucket; or 10 tall and 24 square; or 10 tall, 10 large and 14 small.
    command = f"{COMMAND} --resolution 512 --train_batch_size 9 --max_train_epochs 1 {flags}"
    assert Config.from_command(command).steps == steps


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("--max_train_epochs 1", {"steps": 34, "batch_size": 1, "lr_warmup_steps": 5, "sample_every": 34}),
        ("--max_train_steps 100", {"steps": 50, "batch_size": 1}),
        ("--max_train_epochs 1 --train_batch_size 4", {"steps": 17, "batch_size": 2, "lr_warmup_steps": 10}),
        ("--max_train_epochs 1 --gradient_accumulation_steps 2", {"steps": 34, "accumulation": 1}),
        ("--max_train_epochs 3 --train_data_dir elsewhere", {"epochs": 3, "batch_size": 1}),
        ("--max_train_steps 100 --reg_data_dir empty", {"steps": 100, "concepts": ()}),
    ],
)
def test_class_images_leave_each_photo_shown_as_often_as_in_sd_scripts(flags, expected):
    Path("empty").mkdir()
    more = "--reg_data_dir reg --lr_scheduler cosine --lr_warmup_steps 10 --sample_every_n_epochs 1"
    # An epoch has 34 photos, and as many class images.
    assert_has(Config.from_command(f"{COMMAND} {more} {flags}"), **expected)


def test_ai_toolkit_gives_every_other_step_to_class_images():
    job = FLUX_JOB.replace("datasets:", "datasets:\n        - {folder_path: reg/1_toy, is_reg: true}")
    assert_has(read(job, "job.yaml"), steps=300, accumulation=1)


def test_only_nbkits_own_settings_get_output_preservation_unasked():
    theirs = [read(COMMAND, "run.sh"), read(GUI, "gui.json"), read(FLUX_JOB, "job.yaml"), read(ONETRAINER, "one.json")]
    assert [config.preservation for config in theirs] == [0] * 4
    assert read(GUI, "gui.json", preservation=1).preservation == 1
    assert read('model = "demo"\ndata = "demo"\noutput = "out"').preservation is None


def test_only_kohya_reads_a_folders_number_as_repeats():
    command = "python train_text_to_image_lora.py --pretrained_model_name_or_path demo --train_data_dir img"
    concepts = [{"path": "img/10_sks toy"}, {"path": "img/2_zwx hat"}]
    for config in (
        read(FLUX_JOB.replace("toys", "img"), "job.yaml"),
        read(ONETRAINER | {"concepts": concepts}, "preset.json"),
        Config.from_command(command),
    ):
        assert [example.repeats for example in nbkit.read_data(config).examples] == [1] * 5


@pytest.mark.parametrize(("more", "told"), [("", True), (", cache_text_embeddings: true", False)])
def test_a_job_that_reads_no_captions_gets_a_warning(capsys, more, told):
    read(FLUX_JOB.replace("lr: 1e-4", f"unload_text_encoder: true{more}"), "job.yaml")
    assert ("unload_text_encoder, ai-toolkit reads no caption" in capsys.readouterr().out) == told


def test_ai_toolkits_cached_captions_do_not_vary():
    job = FLUX_JOB.replace("toys,", "toys, shuffle_tokens: true, token_dropout_rate: 0.1,")
    assert_has(read(job, "job.yaml"), shuffle_tags=True, tag_dropout=0.1)
    assert_has(
        read(job.replace("lr: 1e-4", "cache_text_embeddings: true"), "job.yaml"), shuffle_tags=False, tag_dropout=0
    )


def test_sizes_are_rounded_to_what_the_model_takes(capsys):
    job = FLUX_JOB.replace("768", "1000").replace("guidance_scale: 4", "width: 100\n        height: 75")
    assert_has(read(job, "job.yaml"), resolution=(512, 992), sample_width=96, sample_height=64)
    assert "sample_width is rounded to 96" in capsys.readouterr().out
    assert read(ONETRAINER | {"resolution": "500"}, "preset.json").resolution == 496
    for script, side in (("lora_sdxl", 1000), ("lora_flux", 992)):
        command = f"python train_dreambooth_{script}.py --resolution 1004"
        assert Config.from_command(command, model="demo", data="toys").resolution == side


def test_masks_in_the_folder_count_only_if_the_config_asks():
    Path("toys/masks").mkdir()
    Image.new("L", (64, 64), 255).save("toys/masks/0.png")
    assert read(TRAINING).masks == read(FLUX_JOB, "job.yaml").masks == "none"
    assert read(TRAINING, data="toys", batch_size=1).steps == 3 * 3 * 5


def test_base_weights_become_the_training_adapter():
    Path("undo.safetensors").touch()
    turbo = TRAINING.replace("networks.lora", "networks.lora_zimage") + r"base_weights = ['D:\lora\undo.safetensors']"
    assert read(turbo).training_adapter == "undo.safetensors"
    for other in (f"{turbo}\nbase_weights_multiplier = [0.5]", turbo.replace("']", "', 'style.safetensors']")):
        assert "base_weights cannot be followed" in refusal(other)
        assert read(other, training_adapter="none").training_adapter == "none"


def test_the_guis_json(capsys):
    config = read(GUI, "gui.json")
    # Unlike sd-scripts, the GUI rounds once: 34 x 3 / 4.
    assert_has(config, steps=26, lr_warmup_steps=2, rank=16, alpha=4, learning_rate=1e-4, train_text_encoder=False)
    assert "conv1" not in config.target_layers and "as in the GUI: conv_dim." in capsys.readouterr().out
    assert "conv1" in read(GUI | {"LoRA_type": "Kohya LoCon", "conv_dim": 4, "conv_alpha": 1}, "gui.json").target_layers


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({}, {"steps": 26, "text_encoder_lr": 1e-6}),
        ({"learning_rate_te": 0}, {"train_text_encoder": False}),
        ({"stop_text_encoder_training": -1}, {"train_text_encoder": False}),
        ({"stop_text_encoder_training": 25}, {"text_encoder_fraction": 0.25}),
        ({"sdxl": True, "learning_rate_te1": 2e-6, "learning_rate_te2": 2e-6}, {"text_encoder_lr": 2e-6}),
        ({"sdxl": True, "learning_rate_te1": 0, "learning_rate_te2": 0}, {"train_text_encoder": False}),
        ({"flux1_checkbox": True, "guidance_scale": 2}, {"train_text_encoder": False, "train_guidance": 2}),
        # 3 images x 8 repeats x 3 epochs, in batches of 4.
        (FINETUNE_TAB, {"data": "toys", "steps": 18, "batch_size": 4, "crop": "bucket", "train_text_encoder": False}),
        (FINETUNE_TAB | {"flip_aug": True}, {"steps": 9}),
        (FINETUNE_TAB | {"sdxl_checkbox": True, "train_text_encoder": True}, {"text_encoder_lr": 1e-5}),
    ],
)
def test_the_guis_other_tabs_are_full_fine_tunes(fields, expected, capsys):
    assert_has(read(DREAMBOOTH_TAB | fields, "gui.json"), adapter="none", learning_rate=1e-5, **expected)
    assert "This is a full fine-tune" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("script", "flags", "expected"),
    [
        ("train_db.py", "--stop_text_encoder_training 400", {"text_encoder_fraction": 0.25}),
        ("sdxl_train.py", "--fused_optimizer_groups 4 --diffusers_xformers", {"train_text_encoder": False}),
        ("sdxl_train.py", "--train_text_encoder", {"text_encoder_lr": 2e-6}),
        ("flux_train.py", "--blockwise_fused_optimizers --skip_latents_validity_check", {"train_guidance": 3.5}),
    ],
)
def test_a_command_for_a_full_fine_tune(script, flags, expected):
    config = Config.from_command(f"{COMMAND.replace('train_network.py', script)} {flags}")
    assert_has(config, adapter="none", **expected)


def test_a_toml_is_a_fine_tunes_only_if_a_key_says_so():
    assert "no network_module" in refusal(BARE)
    assert "no network_module" in refusal(BARE + "train_text_encoder = true\nunet_lr = 1e-4")
    assert_has(read(BARE + "learning_rate_te = 1e-6"), adapter="none", text_encoder_lr=1e-6)
    both = "train_text_encoder = true\nlearning_rate_te1 = 3e-6\nlearning_rate_te2 = 3e-6"
    assert_has(read(BARE + both), adapter="none", text_encoder_lr=3e-6)


@pytest.mark.parametrize(
    ("flags", "fall", "floor"),
    [
        ("T_max=1000", 1000, 0),
        ("T_max=100 eta_min=5e-5", 100, 0.5),
        ("T_max=200 --num_processes 2", 100, 0),
        ("T_max=200 --reg_data_dir reg", 100, 0),
    ],
)
def test_cosine_annealing_is_followed_whatever_the_runs_length(flags, fall, floor):
    config = Config.from_command(f"{ANNEALED} {flags}")
    *stairs, last = (rule.split(":") for rule in config.lr_rules.split(","))
    for step in range(config.steps):
        factor = float(next((rate for rate, end in stairs if step < int(end)), last[0]))
        assert factor == pytest.approx(floor + (1 - floor) * (1 + math.cos(math.pi * step / fall)) / 2, abs=0.04)
    assert config.lr_schedule == "piecewise_constant"


def test_cosine_annealing_over_the_whole_run_is_the_cosine():
    assert Config.from_command(f"{ANNEALED} T_max=400").lr_schedule == "cosine"
    assert Config.from_command(f"{ANNEALED} T_max=9", lr_schedule="linear").lr_schedule == "linear"


@pytest.mark.parametrize(
    ("keys", "told"),
    [
        ('network_weights = "old.safetensors"\ndim_from_weights = true', "the rank is 8 and alpha 1"),
        ('optimizer_type = "Prodigy"', "the text encoders learn at the denoiser's rate"),
    ],
)
def test_what_nbkit_does_otherwise_is_said(keys, told, capsys):
    read(TRAINING + keys)
    assert told in capsys.readouterr().out


@pytest.mark.parametrize(("arch", "alpha", "guidance"), [("sdxl", 2, 4), ("flux", None, 4), ("zimage", None, 3)])
def test_an_ai_toolkit_job(arch, alpha, guidance):
    config = read(JOB.replace("ARCH", arch), "job.yaml")
    assert_has(config, steps=300, accumulation=2, learning_rate=1e-4, resolution=(512, 768), rank=8, alpha=alpha)
    assert_has(config, trigger="007", add_trigger=True, sample_guidance=guidance, sample_prompts=("a toy --l 3.0",))


@pytest.mark.parametrize(
    "paths", ["control_path: [z, y]", "control_path_1: z, control_path_2: y, control_path_3: null"]
)
def test_ai_toolkits_control_paths_are_the_references(paths):
    job = JOB.replace("toys,", f"toys, {paths},")
    assert read(job.replace("ARCH", "flux2_klein_4b"), "job.yaml").references == ("z", "y")
    with pytest.raises(Error, match="learns edits only with"):
        read(job.replace("ARCH", "flux"), "job.yaml")


@pytest.mark.parametrize(("switch", "arch"), [("is_xl", "sdxl"), ("is_v2", "sd2"), ("is_flux", "flux")])
def test_an_older_job_names_its_model_by_a_switch(switch, arch):
    older = read(JOB.replace("arch: ARCH", f"{switch}: true"), "job.yaml")
    assert older == read(JOB.replace("ARCH", arch), "job.yaml")


DADAPT = {"optimizer": "prodigy", "d_adaptation": True, "prodigy_decouple": False, "prodigy_bias_correction": False}
RELATIVE = {"adafactor_relative_step": True, "learning_rate": None, "text_encoder_lr": None, "lr_schedule": "constant"}


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        (
            TRAINING + 'optimizer_type = "DAdaptAdam"\noptimizer_args = ["growth_rate=1.02"]',
            DADAPT | {"d_adaptation_growth": 1.02, "weight_decay": 0},
        ),
        (ONETRAINER | {"optimizer": {"optimizer": "DADAPT_ADAM", "growth_rate": "inf"}}, DADAPT),
        (FLUX_JOB.replace("lr: 1e-4", "optimizer: dadaptation"), DADAPT | {"learning_rate": 1}),
        (TRAINING + 'optimizer_type = "Adafactor"', RELATIVE | {"lr_warmup_steps": 0, "train_text_encoder": True}),
        (
            GUI | {"optimizer": "Adafactor", "optimizer_args": "warmup_init=True", "lr_scheduler": "adafactor"},
            RELATIVE | {"lr_warmup_steps": 10_000},
        ),
        (
            ONETRAINER | {"optimizer": {"optimizer": "ADAFACTOR", "relative_step": True, "scale_parameter": True}},
            RELATIVE | {"lr_warmup_steps": 0},
        ),
    ],
    ids=lambda _: "",
)
def test_the_optimizers_that_find_their_own_rate(content, expected):
    assert_has(read(content, "config.txt"), **expected)


def test_an_override_takes_the_place_of_their_own_rate():
    relative = GUI | {"optimizer": "Adafactor", "lr_scheduler": "adafactor"}
    assert_has(read(relative, "a.json", learning_rate=1e-4), adafactor_relative_step=False, learning_rate=1e-4)
    assert_has(read(relative, "a.json", optimizer="adamw"), adafactor_relative_step=False)
    assert not read(TRAINING + 'optimizer_type = "DAdaptAdam"', optimizer="prodigy").d_adaptation
    (line,) = refusal(relative | {"optimizer_args": "scale_parameter=False"}, "a.json").splitlines()
    assert "scale_parameter cannot be followed" in line


def ranged_job(arch, keys):
    return JOB.replace("ARCH", arch).replace("lr: 1e-4", f"min_denoising_steps: 100, max_denoising_steps: 700{keys}")


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        (f"{COMMAND} {RANGE}", (0.1, 0.7)),
        (f"{COMMAND} --min_timestep 500 --max_timestep 500", (0.5, 0.501)),
        (GUI | {"min_timestep": 0, "max_timestep": 1000}, None),
        # sd-scripts reads them only for UNets, and musubi-tuner counts from the noise under its default sampling.
        (f"{COMMAND.replace('train_network', 'flux_train_network')} {RANGE}", None),
        (f"{MUSUBI} {RANGE}", (0.3, 0.9)),
        (f"{MUSUBI} {RANGE} --timestep_sampling sigmoid", (0.1, 0.7)),
        (ONETRAINER | {"max_noising_strength": 0.8}, (0, 0.8)),
        (ONETRAINER | {"model_type": "Z_IMAGE", "layer_filter": "", "min_noising_strength": 0.25}, (0.25, 1)),
        (ranged_job("sdxl", ""), (0.301, 0.899)),
        (ranged_job("flux", ", timestep_type: shift"), (0.3, 0.9)),
    ],
    ids=lambda _: "",
)
def test_each_trainers_range_of_timesteps(content, expected):
    assert read(content, "config.txt").timestep_range == expected


def test_a_onetrainer_config():
    config = read(ONETRAINER, "preset.json")
    # 3 x 3 images fill 4 batches, and the rest is dropped.
    assert_has(config, steps=40, data="toys", rank=16, alpha=1, learning_rate=3e-4, train_text_encoder=False)
    assert config.target_layers == ("attn2.to_q", "attn2.to_k", "attn2.to_v", "attn2.to_out.0")


UNLAYERED = {key: value for key, value in ONETRAINER.items() if key not in ("text_encoder", "layer_filter")}


@pytest.mark.parametrize(
    ("older", "current"),
    [
        (
            {"optimizer": "PRODIGY", "optimizer_d_coef": 2, "weight_decay": 0.1, "train_text_encoder": False},
            {
                "optimizer": {"optimizer": "PRODIGY", "d_coef": 2, "weight_decay": 0.1},
                "text_encoder": {"train": False},
                "layer_filter": "attentions",
            },
        ),
        (
            {"__version": 1, "unet_learning_rate": 1e-4, "train_text_encoder_epochs": 5, "min_snr_gamma": 3},
            {
                "unet": {"learning_rate": 1e-4},
                "text_encoder": {"stop_training_after": 5},
                "loss_weight_fn": "MIN_SNR_GAMMA",
                "loss_weight_strength": 3,
                "layer_filter": "attentions",
            },
        ),
        (
            {"concepts": [{"path": "toys", "repeats": 4, "enable_random_flip": True}]},
            {"concepts": [{"path": "toys", "balancing": 4, "image": {"enable_random_flip": True}}]},
        ),
        ({"__version": 4, "lora_layers": "attn2"}, {"layer_filter": "attn2"}),
        ({"__version": 7, "lora_layers": "to_[qv]", "lora_layers_regex": True}, {"layer_filter": "to_q,to_v"}),
    ],
)
def test_an_older_onetrainer_config_means_the_same_run(older, current):
    assert read(UNLAYERED | older, "a.json") == read(UNLAYERED | current, "a.json") != read(UNLAYERED, "a.json")


def test_a_onetrainer_fine_tune_is_told_that_its_filter_is_left_out(capsys):
    read(ONETRAINER | {"training_method": "FINE_TUNE"}, "a.json")
    assert "Left out: layer_filter" in capsys.readouterr().out


def filtered(pattern):
    return ONETRAINER | {"model_type": "Z_IMAGE", "layer_filter": pattern, "layer_filter_regex": True}


def test_onetrainers_filter_may_look_ahead():
    config = read(filtered("^(?=.*attention)(?!.*refiner).*"), "preset.json")
    assert config.target_blocks == ("layers",) and all("attention" in name for name in config.target_layers)


@pytest.mark.parametrize("pattern", [r"^(.|\w|\S)*(?<!.)\1", "((a{999}){999}){999}"])
def test_a_filter_that_would_never_end_is_refused(pattern, monkeypatch):
    monkeypatch.setattr("nbkit.importers.onetrainer.FILTER_SECONDS", 0.05)
    assert "simpler regular expressions" in refusal(filtered(pattern), "preset.json")


def test_an_epoch_leaves_out_the_photos_that_the_run_has_dropped():
    Path("out").mkdir()
    digest = hashlib.sha256(Path("img/10_sks toy/0.png").read_bytes()).hexdigest()[:12]
    Path("out/dropped.json").write_text(json.dumps({digest: []}))
    config = Config.from_command(f"{COMMAND} --max_train_epochs 1")
    assert config.steps == nbkit.read_data(config).samples == 2 * 10 + 2 * 2


def test_block_indices_pass_over_layers_outside_any_block():
    command = f"{COMMAND.replace('train_network', 'krea2_train_network')} --network_args train_double_block_indices=0"
    assert Config.from_command(command).target_blocks == ("transformer_blocks.0",)


def test_a_new_family_needs_only_its_record():
    record = known.OtherTrainers(
        layers=known.within("stages", "widen narrow", 2) | known.within("", "head"),
        diffusers=(known.Script("train_dreambooth_lora_toy.py", known.FLOW_LORA, ("widen", "narrow")),),
        kohya=known.Kohya(script="toy_train_network.py", module="networks.lora_toy", adapted="stages"),
        kohya_gui=known.KohyaGui(checkbox="toy_checkbox", lora_type="toy"),
        ai_toolkit=known.AiToolkit(names=("toy",), in_blocks="stages"),
        onetrainer=known.OneTrainer(names=("toy",)),
    )
    FAMILIES.append(replace(FAMILIES[0], title="Toy", other_trainers=record))
    try:
        configs = [
            Config.from_command("python train_dreambooth_lora_toy.py", model="demo", data="toys"),
            Config.from_command(COMMAND.replace("train_network", "toy_train_network")),
            read(TRAINING.replace("networks.lora", "networks.lora_toy")),
            read(GUI | {"toy_checkbox": True, "LoRA_type": "Toy"}, "gui.json"),
            read(JOB.replace("ARCH", "toy"), "job.yaml"),
            read(ONETRAINER | {"model_type": "TOY", "layer_filter": "stages"}, "preset.json"),
        ]
    finally:
        FAMILIES.pop()
    assert {config.target_layers for config in configs} == {("widen", "narrow")}


def test_a_musubi_tuner_command():
    Path("edits.toml").write_text('[[datasets]]\nimage_directory = "toys"\nnum_repeats = 2\nresolution = [512, 512]')
    flags = "--dit demo --dataset_config edits.toml --network_module networks.lora_zimage --max_train_epochs 2"
    config = Config.from_command(f"python zimage_train_network.py {flags}", output="out")
    assert_has(config, steps=12, data="toys", target_blocks=("layers",), train_text_encoder=False)


@pytest.mark.parametrize(
    ("text", "name"), [(TRAINING, "a.toml"), (JOB.replace("ARCH", "flux"), "a.yaml")], ids=["toml", "yaml"]
)
def test_a_config_saved_from_a_chat_reads_the_same(text, name):
    copied = text.replace(" = ", "\xa0=\xa0").replace("\n  ", "\n\xa0\xa0").replace("\n", "\r")
    assert read(f"```text\n{copied}\n```", f"hats/{name}") == read(text, name)


def test_overrides_win_and_steps_are_counted_from_them():
    assert_has(read(GUI, "gui.json", data="toys", batch_size=1, rank=2), data="toys", steps=9, rank=2)
    assert read(GUI, "gui.json", data=".").steps == 26  # a project folder, whose class images are no photos
    assert read(TRAINING + 'optimizer_type = "Lion"', optimizer="adamw", steps=5).steps == 5


def test_paths_are_found_from_the_current_folder_and_then_beside_the_file():
    own = 'model = "demo"\ndata = ["toys", "2_zwx hat"]\noutput = "run"\n'
    assert_has(read(own, "img/own.toml", rank=2), data=("toys", "img/2_zwx hat"), output="run", rank=2)
    command = "python train_dreambooth_lora.py --pretrained_model_name_or_path demo --instance_data_dir 1_toy"
    assert read(command, "reg/train.sh").data == "reg/1_toy"


@pytest.mark.parametrize(
    ("content", "name", "message"),
    [
        (TRAINING + "min_timestep = 1200", "a.toml", "min_timestep cannot be followed: nbkit needs a lowest"),
        (f"{MUSUBI} {RANGE} --timestep_sampling shift --discrete_flow_shift 2", "a.sh", "after it narrows them"),
        (f"{MUSUBI} {RANGE} --timestep_sampling sigmoid --preserve_distribution_shape", "a.sh", "cut off its ends"),
        (FLUX_JOB.replace("lr: 1e-4", "min_denoising_steps: 100"), "a.yaml", "cut off its ends"),
        (TRAINING + 'optimizer_type = "Lion"', "a.toml", "optimizer_type cannot be followed"),
        (TRAINING.replace("= 8", '= "many"'), "a.toml", "network_dim has a value"),
        (TRAINING.replace("sets.toml", "gone.toml"), "a.toml", "dataset_config names is not here"),
        (COMMAND + " --network_dimm 8", "a.sh", "Did you mean '--network_dim'"),
        (GUI | {"LoRA_type": "LyCORIS/iA3"}, "a.json", "LoRA_type cannot be followed"),
        (DREAMBOOTH_TAB | {"token_string": "zwx"}, "a.json", "no textual inversion alone"),
        (ONETRAINER | {"training_method": "EMBEDDING"}, "a.json", "no textual inversion alone"),
        (FLUX_JOB.replace("sd_trainer", "slider"), "a.yaml", "as the setting slider"),
        (BARE + "train_text_encoder = true\nlearning_rate_te2 = 0", "a.toml", "one text encoder alone"),
        (BARE + 'block_lr = "1e-3,0"', "a.toml", "block_lr cannot be followed"),
        (COMMAND + " --dim_from_weights", "a.sh", "takes no rank from a file"),
        (TRAINING + 'lr_scheduler_type = "OneCycleLR"', "a.toml", "follows only CosineAnnealingLR"),
        (ANNEALED + " eta_min=0", "a.sh", "needs a T_max"),
        (ANNEALED.replace("400", "4000") + " T_max=9", "a.sh", "so many cycles"),
        (ANNEALED.replace("img", "gone") + " T_max=9 --max_train_epochs 2", "a.sh", "images to count them from"),
        (ONETRAINER | {"__version": 3, "noising_weight": 2}, "a.json", "noising_weight or"),
        (ONETRAINER | {"align_prop": True}, "a.json", "align_prop cannot be followed"),
        (ONETRAINER | {"train_unet_epochs": 5}, "a.json", "trains the denoiser for the whole run"),
        (JOB.replace("ARCH", "wan21"), "a.yaml", "model.arch is a model that nbkit does not train"),
        (JOB.replace("  name", "\tname"), "a.yaml", "not valid YAML at line 4"),
        ("".join(f"key{number} = 1\n" for number in range(200)), "a.toml", "and 195 more"),
        ('# The settings last used. nbkit rewrites this file.\nmodel = "demo"', "nbkit.toml", "cut short"),
    ],
    ids=lambda value: value if len(value) < 50 and isinstance(value, str) else "",
)
def test_a_refusal_is_short_and_names_its_cause(content, name, message):
    assert message in (found := refusal(content, name)) and len(found) < 300


def test_an_unknown_key_gets_a_remark(capsys):
    read(TRAINING + "of_a_fork = 3")
    assert "does not know them: of_a_fork." in capsys.readouterr().out


def test_no_secret_is_kept_or_shown(capsys):
    token, key = "hf_" + "s3cret" * 6, "s3cret" * 7
    secrets = f'huggingface_token = "{token}"\nwandb_api_key = "{key}"\n'
    shown = [
        read(TRAINING + secrets),
        read(GUI | {"huggingface_token": token, "additional_parameters": f"--wandb_api_key={key}"}, "gui.json"),
        read(ONETRAINER | {"secrets": {"huggingface_token": token, "cloud": {"api_key": key}}}, "preset.json"),
        Config.from_command(f"{COMMAND} --huggingface_token {token} --wandb_api_key {key}"),
        refusal(TRAINING + secrets + secrets),
        refusal(TRAINING.replace('"toy"', f'"{token}"')),
    ]
    assert "s3cret" not in f"{shown} {capsys.readouterr()}"


def test_the_command_line_plans_a_config(capsys):
    Path("gui.json").write_text(json.dumps(GUI | {"optimizer": "Lion", "max_resolution": "32"}))
    assert main(["plan", "gui.json"]) == 1 and "optimizer cannot be followed" in capsys.readouterr().err
    assert main(["plan", "gui.json", "--optimizer", "adamw", "--batch-size", "2"]) == 0
    assert "has 51 steps" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("family", "arch", "adapted", "left"),
    [
        ("klein", "flux2_klein_4b", "to_qkv_mlp_proj", "embedder"),
        pytest.param("sdxl", "sdxl", "ff.net.2", "resnets", marks=pytest.mark.slow),
        pytest.param("flux-dev", "flux", "norm1.linear", "embedder", marks=pytest.mark.slow),
        pytest.param("z-image", "zimage", "feed_forward.w2", "refiner", marks=pytest.mark.slow),
        pytest.param("anima", "anima", "norm1.linear_1", "time_embed", marks=pytest.mark.slow),
        pytest.param("krea", "krea2", "to_gate", "time_embed", marks=pytest.mark.slow),
    ],
)
def test_the_layers_are_those_of_the_model(model, family, arch, adapted, left):
    config = read(JOB.replace("ARCH", arch), "job.yaml", model=model(family), resolution=32)
    names = " ".join(nbkit.Trainer(config).weights())
    assert adapted in names and left not in names


MOVED = r"""
network_dim = 8
max_train_epochs = 1
[[datasets]]
  [[datasets.subsets]]
  image_dir = 'D:\lora\img\2_zwx hat'
  num_repeats = 2
  class_tokens = "zwx hat"
  [[datasets.subsets]]
  image_dir = 'D:\lora\img\10_sks toy'
  num_repeats = 5
  class_tokens = "sks toy"
  [[datasets.subsets]]
  image_dir = 'D:\lora\reg\1_toy'
  is_reg = true
"""


@pytest.mark.parametrize("data", [".", "img", ["img/10_sks toy", "img/2_zwx hat"]])
def test_the_folders_of_a_moved_project_are_found_by_their_names(data):
    config = read(MOVED, model="demo", output="out", data=data)
    assert_has(config, steps=2 * 2 + 3 * 5, data=("img/2_zwx hat", "img/10_sks toy"), repeats=(2, 1))
    assert [(each.prompt, each.class_data) for each in config.concepts] == [("zwx hat", "reg/1_toy"), ("sks toy", None)]


@pytest.mark.parametrize(("overrides", "folder"), [({}, "reg"), ({"class_data": "reg/1_toy"}, "reg/1_toy")])
def test_the_class_images_of_a_moved_project_are_read(overrides, folder):
    config = read(GUI | {"train_data_dir": "D:/a/img", "reg_data_dir": "D:/a/reg"}, "gui.json", data=".", **overrides)
    assert config.concepts[0].class_data == folder and len(nbkit.read_data(config).class_examples) == 1


def test_class_images_that_did_not_move_with_the_photos_get_a_remark(capsys):
    config = read(GUI | {"reg_data_dir": "D:/a/people"}, "gui.json", data="toys")
    assert len(nbkit.read_data(config).examples) == 3 and "class folder people" in capsys.readouterr().out


def test_a_mistyped_key_gets_a_suggestion(capsys):
    read(TRAINING.replace("network_dim", "network_dims"))
    assert "network_dims (did you mean network_dim?)" in capsys.readouterr().out
