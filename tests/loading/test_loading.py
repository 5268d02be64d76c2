import shutil

import huggingface_hub
import pytest
import torch
from safetensors.torch import load_file, save_file

import nbkit
from tests.support.checks import edit_json, same_bits, stock_pipeline

UNET = "unet/diffusion_pytorch_model.safetensors"


@pytest.fixture(scope="session")
def crowded_folder(model, tmp_path_factory):
    """As SD 1.5 is published: several copies of each weight, a safety checker, and single-file checkpoints."""
    folder = shutil.copytree(model("sd1"), tmp_path_factory.mktemp("crowded") / "model")
    stock_pipeline(folder).to(dtype=torch.float16).save_pretrained(folder, variant="fp16")
    (folder / "safety_checker").mkdir()
    extras = ["v1-5.ckpt", "v1-5.safetensors", "safety_checker/model.safetensors", "unet/model.onnx"]
    for name in [*extras, "unet/diffusion_pytorch_model.bin", "unet/diffusion_pytorch_model.non_ema.safetensors"]:
        (folder / name).write_bytes(name.encode())
    edit_json(folder / "model_index.json", safety_checker=["stable_diffusion", "StableDiffusionSafetyChecker"])
    return folder


@pytest.fixture
def crowded_repository(hub, crowded_folder, tmp_path):
    hub.folders["org/model"] = shutil.copytree(crowded_folder, tmp_path / "model")
    return hub


def weights_downloaded(hub):
    return sorted(name for name in hub.downloaded if not name.endswith(".json"))


@pytest.mark.parametrize(("precision", "variant"), [("fp32", ""), ("fp16", ".fp16")])
def test_only_the_needed_files_download(crowded_repository, configure, precision, variant):
    nbkit.Trainer(configure(model="org/model", precision=precision, sample_steps=1)).validate()
    assert weights_downloaded(crowded_repository) == [
        f"text_encoder/model{variant}.safetensors",
        f"unet/diffusion_pytorch_model{variant}.safetensors",
        "vae/diffusion_pytorch_model.safetensors",
    ]


def test_a_new_runtime_downloads_only_the_denoiser(crowded_repository, configure):
    nbkit.Trainer(configure(model="org/model")).run(steps=1)
    shutil.rmtree(huggingface_hub.constants.HF_HUB_CACHE)
    crowded_repository.downloaded.clear()
    assert nbkit.Trainer(configure(model="org/model")).step().step == 2
    assert {name.split("/")[0] for name in weights_downloaded(crowded_repository)} == {"unet"}


def test_offline_the_cache_serves_and_a_missing_model_is_explained(crowded_repository, configure, monkeypatch):
    nbkit.Trainer(configure(model="org/model")).run(steps=1)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    assert nbkit.Trainer(configure(model="org/model")).step().step == 2
    with pytest.raises(nbkit.Error, match="HF_HUB_OFFLINE is set"):
        nbkit.load_pipeline("org/other")


@pytest.mark.parametrize(
    ("file", "changes", "message"),
    [
        ("model_index.json", {"_class_name": "StableDiffusion3Pipeline"}, "StableDiffusion3Pipeline.*FLUX.1, SDXL"),
        ("model_index.json", {"unet": ["my_code", "MyUNet"]}, "runs no code that comes with a model"),
        ("model_index.json", {"text_encoder": [None, None]}, "has no text_encoder"),
        ("model_index.json", {"scheduler": ["diffusers", "EDMEulerScheduler"]}, "trained for EDMEulerScheduler"),
        ("unet/config.json", {"in_channels": 9}, "an image or a mask"),
        ("unet/config.json", {"time_cond_proj_dim": 256}, "distilled"),
        ("unet/config.json", {"quantization_config": {"load_in_4bit": True}}, "is quantized, and not to"),
        ("scheduler/scheduler_config.json", {"prediction_type": "sample"}, "prediction type is sample"),
    ],
)
def test_an_unsupported_model_is_refused_before_any_weights(crowded_repository, configure, file, changes, message):
    edit_json(crowded_repository.folders["org/model"] / file, **changes)
    with pytest.raises(nbkit.Error, match=message):
        nbkit.Trainer(configure(model="org/model"))
    assert not weights_downloaded(crowded_repository)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("org/misspelt", "Check the spelling"),
        ("org/a-lora", "has no model_index.json"),
        ("{folder}", "has no model_index.json"),
        ("{folder}/nowhere", "no model folder at .*nowhere"),
        ("{folder}/model.safetensors", "no file at"),
    ],
)
def test_what_is_no_model(hub, photos, name, message):
    hub.folders["org/a-lora"] = photos
    with pytest.raises(nbkit.Error, match=message):
        nbkit.load_pipeline(name.format(folder=photos))


def drop_a_tensor(path):
    tensors = {name: tensor.clone() for name, tensor in load_file(path).items()}
    del tensors[sorted(tensors)[-1]]
    save_file(tensors, path, {"format": "pt"})


@pytest.mark.parametrize(
    ("file", "damage", "message"),
    [
        (UNET, lambda path: path.write_bytes(path.read_bytes()[:-50]), "Cannot load the unet"),
        (UNET, lambda path: path.unlink(), "no weights in unet/"),
        (UNET, drop_a_tensor, "Cannot load the unet"),
        ("text_encoder/model.safetensors", drop_a_tensor, "its file lacks"),
        ("tokenizer/tokenizer.json", lambda path: path.unlink(), "vocabulary is missing"),
        ("vae/config.json", lambda path: path.write_text("<html>"), "vae/config.json .* damaged"),
    ],
)
def test_a_damaged_folder_is_named(configure, model_copy, file, damage, message):
    damage((folder := model_copy("sd1")) / file)
    with pytest.raises(nbkit.Error, match=message):
        nbkit.Trainer(configure(model=folder))


@pytest.mark.slow
@pytest.mark.each_version
@pytest.mark.parametrize(
    "options",
    [{"max_shard_size": "20KB"}, {"max_shard_size": "20KB", "variant": "fp16"}, {"safe_serialization": False}],
)
def test_every_layout_of_weights_loads(hub, model, tmp_path, options):
    (stock := stock_pipeline(model("sd1"))).save_pretrained(tmp_path / "saved", **options)
    hub.folders["org/model"] = tmp_path / "saved"
    # The first time as the files arrive, and the second from the cache.
    for loaded in (nbkit.load_pipeline("org/model"), nbkit.load_pipeline("org/model")):
        for name in ("unet", "vae", "text_encoder"):
            assert same_bits(getattr(loaded, name).state_dict(), getattr(stock, name).state_dict())


@pytest.mark.parametrize("other", ["sdxl", "flux-dev"])
def test_a_lora_of_another_model_is_refused(configure, model, other):
    path = nbkit.Trainer(configure()).export()
    with pytest.raises(nbkit.Error, match="not a whole LoRA for this model"):
        nbkit.load_pipeline(model(other), lora=path)
    with pytest.raises(nbkit.Error, match=r"no \.safetensors file"):
        nbkit.load_pipeline(model(other), lora=path.with_stem("gone"))
