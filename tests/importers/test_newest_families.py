"""Commands and configs for FLUX 3 klein and Qwen-Image 2.1."""

import math
from pathlib import Path

import pytest

import nbkit
from nbkit import Config, Error
from tests.support.checks import assert_has, has_learned

ATTENTION = ("to_q", "to_k", "to_v", "to_out.0")
JOB = """
config:
  name: toy
  process:
    - type: diffusion_trainer
      training_folder: out
      model: {{{model}}}
      network: {{type: lora, linear: 2, network_kwargs: {{ignore_if_contains: [{ignored}]}}}}
      datasets: [{{folder_path: toys, resolution: 1050, default_caption: a toy}}]
      train: {{steps: 2, lr: 1e-2, timestep_type: shift}}
"""
QWEN, FLUX3 = "arch: qwen_image_2, name_or_path: Comfy-Org/Qwen-Image-2.1", "arch: flux3, name_or_path: a/b"
MUSUBI = """
dit = "dit.safetensors"
output_dir = "out"
network_module = "networks.lora_qwen_image_21"
timestep_sampling = "qwen_shift"
[[datasets]]
image_directory = "toys"
resolution = [1024, 1024]
"""
# At 4096 patches.
QWEN_SHIFT = round(math.exp(0.5 + 0.4 * 3840 / 7936), 3)


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def read(text, **overrides):
    Path("config.txt").write_text(text)
    return Config.from_file("config.txt", **overrides)


def job(model, ignored=""):
    return JOB.format(model=model, ignored=ignored)


def command(script, flags=""):
    return f"python train_dreambooth_lora_{script}.py --pretrained_model_name_or_path a/b --dataset_name c/d {flags}"


@pytest.mark.parametrize(("ending", "overrides"), [("", {}), ("_img2img", {"references": "before"})])
def test_diffusers_scripts_keep_their_defaults(ending, overrides):
    flux3 = read(command(f"flux3_klein{ending}", "--text_encoder_out_layers 4 8 12 16 20 24 28 32"), **overrides)
    assert_has(flux3, rank=4, alpha=4, timestep_shift=6.93, timestep_weighting="uniform", training_adapter=None)
    assert flux3.target_layers == (*ATTENTION, "ff.linear_in", "ff.linear_out")
    qwen = read(command(f"qwenimage21{ending}", "--validation_num_inference_steps 8"), **overrides)
    assert_has(qwen, rank=16, alpha=16, timestep_shift=1, target_layers=ATTENTION, sample_steps=8)


def test_the_shift_and_the_sizes_are_the_trainers():
    assert_has(read(job(FLUX3)), timestep_shift=6.93, timestep_weighting="uniform", resolution=1040)
    assert_has(read(job(QWEN), resolution=1024), timestep_shift=QWEN_SHIFT, model="Qwen/Qwen-Image-2.1")
    assert read(job(QWEN)).resolution == 1024
    assert_has(read(MUSUBI), timestep_shift=QWEN_SHIFT, timestep_weighting="logit_normal", train_text_encoder=False)


@pytest.mark.parametrize("text", [command("qwenimage21"), job(QWEN), MUSUBI], ids=["diffusers", "job", "musubi"])
def test_qwen_has_no_training_adapter_unless_it_is_asked_for(text, capsys):
    assert read(text).training_adapter == "none" and "pass training_adapter=None" in capsys.readouterr().out
    assert read(text, training_adapter=None).training_adapter is None and "adapter" not in capsys.readouterr().out


def test_a_turbo_job_keeps_its_own_training_adapter():
    turbo = job(f"{QWEN}, assistant_lora_path: a/b/undo.safetensors, model_kwargs: {{turbo: true}}")
    assert_has(read(turbo), training_adapter="a/b/undo.safetensors", distilled=True)


def test_a_filter_is_followed_only_where_the_names_agree():
    assert read(job(QWEN, "img_mlp")).target_layers == tuple(f"attn.{name}" for name in ATTENTION)
    for text in (job(QWEN, "gate_up"), job(FLUX3, "q_proj")):
        with pytest.raises(Error, match="cannot match those words"):
            read(text)


@pytest.mark.parametrize(
    "text",
    [
        *(job(QWEN.replace("qwen_image_2", arch)) for arch in ("qwen_image", "'qwen_image:2512'", "qwen_image_edit")),
        MUSUBI.replace("_21", ""),
        'model_version = "edit-2511"' + MUSUBI.replace("_21", ""),
        command("qwen_image"),
        "python qwen_image_train_network.py --dit dit.safetensors",
    ],
    ids=lambda _: "",
)
def test_the_first_qwen_image_is_not_taken_for_it(text):
    with pytest.raises(Error, match="a model that nbkit does not train|does not read commands for"):  # noqa: RUF043
        read(text)


@pytest.mark.parametrize(
    ("family", "text", "adapted", "left"),
    [
        ("flux3", job(FLUX3), "txt_mode_blocks.0.ff.linear_in", "embedder"),
        ("qwen-image", job(QWEN), "img_mlp.gate_layer", "txt_in"),
    ],
    ids=["flux3", "qwen-image"],
)
def test_an_imported_job_trains(model, photos, family, text, adapted, left):
    trainer = nbkit.Trainer(read(text, model=model(family), data=photos, resolution=64, sample_steps=1))
    losses = [trainer.step().loss for _ in range(2)]
    assert trainer.finished and all(map(math.isfinite, losses)) and has_learned(trainer)
    names = " ".join(trainer.weights())
    assert adapted in names and left not in names
