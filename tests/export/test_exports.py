import json
from itertools import cycle, product

import peft
import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save, save_file

import nbkit
from nbkit.demo.tiny_models import FAMILIES
from tests.support.checks import (
    difference,
    edit_json,
    files_that_hold,
    finished,
    regenerate,
    same_bits,
    snapshot,
    stock_pipeline,
    stock_pipeline_with_export,
)
from tests.support.recipes import RECIPES


def check_stock_pipeline_reproduces(config):
    trainer = finished(config)
    (sample,) = trainer.validate()
    pipeline = stock_pipeline(config.model)
    assert difference(regenerate(pipeline, sample), sample.image).max() > 4

    pipeline.load_lora_weights(trainer.export(), adapter_name="exported")
    component = "unet" if hasattr(pipeline, "unet") else "transformer"
    loaded = peft.get_peft_model_state_dict(getattr(pipeline, component), adapter_name="exported")
    scale = (config.alpha or config.rank) / config.rank
    # Only an edit reaches the blocks for references, so the export has none of them.
    trained = {name: tensor for name, tensor in trainer.weights().items() if ".image_cond." not in name}
    expected = {name: tensor * (scale if "lora_B" in name else 1) for name, tensor in trained.items()}
    assert same_bits({f"{component}.{name}": tensor for name, tensor in loaded.items()}, expected)
    assert difference(regenerate(pipeline, sample), sample.image).max() <= 1


@pytest.mark.each_version
@pytest.mark.parametrize(
    ("family", "alpha"),
    [
        pytest.param(family, alpha, marks=[] if family in ("sd1", "klein") else pytest.mark.slow)
        for family, alpha in zip(FAMILIES, cycle([5.5, 5.5, None]))
    ],
)
def test_the_stock_pipeline_loads_every_key_and_reproduces_the_gallery(configure, family, alpha):
    check_stock_pipeline_reproduces(configure(family, alpha=alpha, learning_rate=0.03))


@pytest.mark.slow
@pytest.mark.parametrize("adapter", ["dora", "lokr", "loha"])
def test_an_export_has_its_strength_without_its_metadata(configure, tmp_path, adapter):
    trainer = finished(config := configure(adapter=adapter, rank=1, alpha=3, steps=2, learning_rate=0.1))
    save_file(load_file(trainer.export()), bare := tmp_path / "bare.safetensors")
    torch.testing.assert_close(
        nbkit.Trainer(config.replace(output=tmp_path / "next", start_from=bare)).weights(), trainer.weights()
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "layers"),
    [
        ("sd1", ["conv_in", "conv1", "proj_in", "ff.net.2"]),
        ("flux-dev", ["x_embedder", "norm1.linear", "proj_out"]),
        ("z-image", ["t_embedder.mlp.0", "adaLN_modulation.0", "to_v"]),
    ],
)
def test_chosen_layers(configure, family, layers):
    check_stock_pipeline_reproduces(configure(family, target_layers=layers, alpha=4))


@pytest.mark.slow
def test_an_sdxl_that_encodes_its_empty_prompt(configure, model_copy):
    edit_json((folder := model_copy("sdxl")) / "model_index.json", force_zeros_for_empty_prompt=False)
    check_stock_pipeline_reproduces(configure(model=folder))


@pytest.mark.slow
@pytest.mark.parametrize("family", ["sd2", "flux-dev"])
def test_a_half_precision_run_exports_fp32_and_is_reproduced_closely(configure, family):
    trainer = finished(configure(family, precision="fp16", steps=2))
    (sample,) = trainer.validate()
    path = trainer.export()
    assert {tensor.dtype for tensor in load_file(path).values()} == {torch.float32}
    # Scaled fp16 leaves FLUX's noise and activations in fp32.
    pipeline = stock_pipeline(trainer.config.model).to(dtype=torch.float32 if family == "flux-dev" else torch.float16)
    pipeline.load_lora_weights(path)
    assert difference(regenerate(pipeline, sample), sample.image).mean() < 1


def test_each_step_has_its_own_file_and_an_unfinished_run_says_so(configure, capsys):
    trainer = nbkit.Trainer(configure())
    trainer.run(steps=2)
    assert trainer.export().name == "run-step-000002.safetensors"
    assert "unfinished" in capsys.readouterr().out
    trainer.run()
    assert len(list(trainer.export().parent.iterdir())) == 2
    assert "unfinished" not in capsys.readouterr().out
    with pytest.raises(nbkit.Error, match="no export format 'onnx'"):
        trainer.export(format="onnx")


# Each recipe once, and the text encoders' recipes on each kind of encoder. test_kohya.py has the other families' DoRAs.
@pytest.mark.slow
@pytest.mark.each_version
@pytest.mark.parametrize(
    ("family", "recipe"),
    [
        *product(["sd1"], ["locon", "prior", "text"]),
        *product(["sdxl"], ["text-dora", "pivotal", "full-text", "lcm"]),
        *product(["flux-dev"], ["dora", "text", "pivotal", "full"]),
    ],
)
def test_each_recipe_is_reproduced_by_the_stock_pipeline(configure, family, recipe):
    trainer = nbkit.Trainer(configure(family, steps=3, learning_rate=0.03, **RECIPES[recipe]))
    (before,) = trainer.validate()
    trainer.run()
    (sample,) = trainer.validate()
    assert difference(before.image, sample.image).max() > 4
    assert difference(regenerate(stock_pipeline_with_export(trainer), sample), sample.image).max() <= 1
    if recipe in ("pivotal", "lcm"):  # load_pipeline adds the new tokens, and the scheduler.
        pipeline = nbkit.load_pipeline(trainer.config.model, lora=trainer.export())
        assert difference(regenerate(pipeline, sample), sample.image).max() <= 1


@pytest.mark.slow
@pytest.mark.parametrize("family", ["anima", "klein", "z-image", "krea"])
def test_a_fine_tune_is_a_model_of_its_own(configure, model_copy, capsys, family):
    trainer = finished(configure(model=(base := model_copy(family)), adapter="none", steps=2, sample_steps=2))
    (sample,), folder = trainer.validate(), trainer.export()
    assert trainer.export() == folder and not files_that_hold(str(base.parent.parent), folder)
    as_one_file = configure(model=trainer.export("kohya"), components_from=base)
    assert "for ComfyUI, in its folder models/diffusion_models." in capsys.readouterr().out
    for pipeline in (stock_pipeline(folder), nbkit.load_pipeline(folder), nbkit.load_pipeline(as_one_file)):
        assert difference(regenerate(pipeline, sample), sample.image).max() <= 1
    with pytest.raises(nbkit.Error, match="is a whole fine-tuned model"):
        nbkit.load_pipeline(base, lora=folder)


@pytest.mark.slow
@pytest.mark.parametrize("family", ["sdxl", "flux-dev"])
def test_the_stock_pipeline_loads_every_dora_magnitude(configure, family):
    trainer = finished(configure(family, steps=2, **RECIPES["text-dora"]))
    loaded = {
        f"{component}.{name.replace('.default_0', '')}": tensor
        for component, model in stock_pipeline_with_export(trainer).components.items()
        if isinstance(model, torch.nn.Module)
        for name, tensor in model.state_dict().items()
        if "lora_" in name
    }
    assert any(name.startswith("text_encoder") and "magnitude" in name for name in loaded)
    assert same_bits(loaded, trainer.weights())


def test_new_tokens_that_were_left_behind_are_missed(configure):
    path = (trainer := nbkit.Trainer(configure(placeholders="sks"))).export()
    path.with_stem(f"{path.stem}_emb").unlink()
    with pytest.raises(nbkit.Error, match=r"Keep its _emb\.safetensors file beside it"):
        nbkit.load_pipeline(trainer.config.model, lora=path)


@pytest.mark.slow
def test_a_half_precision_fine_tune_exports_a_model_that_trains_and_is_replaced_whole(configure, tmp_path):
    finished(config := configure(adapter="none", precision="fp16", steps=1)).export()
    folder = nbkit.Trainer(config).export()
    assert [path.name for path in folder.parent.iterdir()] == ["run-step-000001"]
    assert nbkit.Trainer(configure(model=folder, output=tmp_path / "next")).step().step == 1


def test_an_export_is_written_again_only_if_it_is_damaged(configure):
    path = (trainer := finished(configure(placeholders="sks", steps=1))).export()
    whole, written_at = path.read_bytes(), path.stat().st_mtime_ns
    assert trainer.export().stat().st_mtime_ns == written_at
    path.write_bytes(whole[:-8] + bytes(8))
    assert trainer.export().read_bytes()[-8:] == whole[-8:]


def test_an_export_replaces_no_file_of_the_users(configure, saved_run):
    (exports := saved_run() / "exports").mkdir(exist_ok=True)
    (notes := exports / "run-step-000006.safetensors").write_text("my notes")
    path = (trainer := nbkit.Trainer(configure())).export()
    assert path.stem.endswith("-2") and notes.read_text() == "my notes"
    with safe_open(path, "pt") as file:
        edited = save(load_file(path), file.metadata() | {"modelspec.thumbnail": "mine"})
    path.write_bytes(edited)
    assert trainer.export() == path and edited in snapshot(exports).values()


@pytest.mark.parametrize("format", ["diffusers", "kohya"])
def test_an_earlier_releases_export_gets_its_scheduler_and_is_replaced_in_place(configure, saved_run, format):
    saved_run(lcm=True, steps=1)
    path = (trainer := nbkit.Trainer(configure(lcm=True, steps=1))).export(format)
    with safe_open(path, "pt") as file:
        metadata = file.metadata()
    own = json.loads(metadata["nbkit"])
    del own["scheduler"]
    # The flag was beside the settings in diffusers' format, and only among them in kohya's.
    if format == "diffusers":
        own["lcm"] = own["settings"].pop("lcm")
    earlier = {key: value for key, value in metadata.items() if key != "ss_seed"} | {"nbkit": json.dumps(own)}
    path.write_bytes(save(load_file(path), earlier))
    assert type(nbkit.load_pipeline(trainer.config.model, lora=path).scheduler).__name__ == "LCMScheduler"
    assert trainer.export(format) == path and list(path.parent.iterdir()) == [path]
