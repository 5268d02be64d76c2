"""Each model is trained and prompted as its makers advise, and a started run as it began."""

import json

import pytest
import torch
from safetensors.torch import save_file

import nbkit
from nbkit.families import flux, krea
from tests.support.checks import forget
from tests.support.recipes import BRIEF


def test_only_the_default_gallery_of_a_new_run_is_prompted_as_its_makers_advise(configure):
    config = configure(
        "anima", prompt="safe, sks toy", trigger="sks toy", sample_prompts=(), learning_rate=None, **BRIEF
    )
    (trainer := nbkit.Trainer(config)).run(steps=1)
    first, *_, last = trainer.validate()
    assert first.prompt == "masterpiece, best quality, score_7, safe, sks toy" and last.prompt.startswith("master")
    assert first.negative_prompt.startswith("worst quality") and first.settings["learning_rate"] == 2e-5
    (tried,), (unguided,) = trainer.draw("mine"), trainer.draw("mine --l 1")
    assert (tried.prompt, tried.negative_prompt, unguided.negative_prompt) == ("mine", first.negative_prompt, None)

    (own,) = nbkit.Trainer(config.replace(sample_prompts="mine")).validate()
    assert (own.prompt, own.negative_prompt) == ("mine", None)
    forget(config, "quality_tags", "usual_negative_prompt")
    earlier = nbkit.Trainer(config).validate()[0]
    assert (earlier.prompt, earlier.negative_prompt) == ("safe, sks toy", None)


def test_a_descendant_is_prompted_as_the_last_ancestor_in_its_name(configure, model, tmp_path):
    (folder := tmp_path / "noobMix (Illustrious)").symlink_to(model("sdxl"))
    (sample,) = nbkit.Trainer(configure(model=folder, sample_prompts=(), **BRIEF)).draw("a toy")
    assert sample.negative_prompt == "worst quality, bad quality"


@pytest.mark.parametrize(
    ("family", "facts", "layer"),
    [
        ("flux-schnell", flux.FACTS, "transformer.single_transformer_blocks.0.attn.to_v"),
        ("krea-turbo", krea.FACTS, "diffusion_model.blocks.0.attn.wq"),
    ],
)
def test_a_distilled_model_gets_its_training_adapter_unless_its_run_began_without(
    configure, model, hub, tmp_path, monkeypatch, capsys, family, facts, layer
):
    repository, _, name = facts.training_adapter.rpartition("/")
    sizes = json.loads((model(family) / "transformer/config.json").read_text())
    width = sizes["num_attention_heads"] * sizes["attention_head_dim"]
    (folder := tmp_path / "published").mkdir()
    save_file(
        {f"{layer}.lora_A.weight": torch.ones(1, width), f"{layer}.lora_B.weight": torch.ones(width, 1)}, folder / name
    )
    hub.folders[repository] = folder

    nbkit.Trainer(config := configure(family, steps=1, **BRIEF)).run()
    assert "this model is distilled" in capsys.readouterr().out and not hub.downloaded
    for entry in facts.training_adapter_fits:
        monkeypatch.setitem(facts.training_adapter_fits, entry, sizes[entry])
    forget(config, "usual_training_adapter")
    nbkit.Trainer(config)
    assert "It trains under" not in capsys.readouterr().out
    nbkit.Trainer(config.replace(output=tmp_path / "new"))
    assert f"It trains under {facts.training_adapter}" in capsys.readouterr().out and hub.downloaded == [name]
