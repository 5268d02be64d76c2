"""Text-encoder LoRA and pivotal tuning."""

import pytest
import torch
from safetensors.torch import load_file
from transformers import CLIPTextModel, T5EncoderModel

import nbkit
from tests.support.checks import (
    calls_to,
    difference,
    edit_json,
    finished,
    regenerate,
    same_bits,
    stock_pipeline_with_export,
)


def components_changed_by_a_step(trainer):
    before = trainer.weights()
    trainer.step()
    return {name.split(".")[0] for name, tensor in trainer.weights().items() if not torch.equal(tensor, before[name])}


@pytest.mark.parametrize(
    ("family", "denoiser", "encoders", "recipe"),
    [
        ("sd1", "unet", {"text_encoder"}, {"train_text_encoder": True}),
        ("sdxl", "unet", {"text_encoder", "text_encoder_2"}, {"train_text_encoder": True}),
        ("sdxl", "unet", {"text_encoder", "text_encoder_2"}, {"placeholders": "sks"}),
        ("flux-dev", "transformer", {"text_encoder"}, {"train_text_encoder": True}),
    ],
)
def test_every_clip_learns_until_its_fraction_is_over(configure, family, denoiser, encoders, recipe):
    trainer = nbkit.Trainer(configure(family, steps=5, text_encoder_fraction=0.4, **recipe))
    with calls_to(T5EncoderModel) as t5_calls:
        changed = [components_changed_by_a_step(trainer) for _ in range(4)]
    assert changed == [{denoiser, *encoders}] * 2 + [{denoiser}] * 2
    assert not t5_calls


def test_text_encoders_have_their_own_rate_and_decay(configure):
    settings = {"text_encoder_lr": 0.002, "text_encoder_weight_decay": 5, "weight_decay": 0, "adam_epsilon": 1e-12}
    trainer = nbkit.Trainer(configure(train_text_encoder=True, **settings))
    before = trainer.weights()
    trainer.step()
    checked = set()
    for name, tensor in trainer.weights().items():
        rate, decay = (0.002, 5) if name.startswith("text") else (0.01, 0)
        if "lora_A" in name:  # no gradient yet
            torch.testing.assert_close(tensor, before[name] * (1 - rate * decay))
            checked.add(("decay", decay))
        elif ".v_proj." in name or ".to_v." in name:  # Adam's first update is the rate itself
            assert tensor.abs().max() == pytest.approx(rate, rel=1e-3)
            checked.add(("rate", rate))
    assert len(checked) == 4


def test_only_the_new_rows_change(configure, model):
    trainer = nbkit.Trainer(configure(placeholders="sks", tokens_per_placeholder=3, weight_decay=1))
    start = trainer.weights()["text_encoder.new_tokens"]
    with calls_to(CLIPTextModel) as calls:
        trainer.run()
    published = load_file(model("sd1") / "text_encoder/model.safetensors")
    clip = getattr(calls[-1].module, "text_model", calls[-1].module)
    live = {name.replace(".table.", "."): tensor for name, tensor in clip.state_dict().items()}
    assert same_bits(live, {name.removeprefix("text_model."): tensor for name, tensor in published.items()})

    assert start.std().item() == pytest.approx(live["embeddings.token_embedding.weight"].std().item(), rel=0.3)
    path = trainer.export()
    (rows,) = load_file(path.with_stem(f"{path.stem}_emb")).values()
    assert rows.shape == (3, 16) and (rows != start).all()


@pytest.mark.parametrize(("family", "name"), [("sdxl", "text_encoder_2"), ("flux-dev", "text_encoder")])
@pytest.mark.slow
def test_clip_pools_at_the_end_token_and_not_at_a_new_one(configure, model_copy, family, name):
    edit_json((folder := model_copy(family)) / name / "config.json", eos_token_id=2)  # as published
    trainer = nbkit.Trainer(configure(model=folder, placeholders="sks", sample_steps=1))
    pipeline = nbkit.load_pipeline(folder, lora=trainer.export())
    end = pipeline.tokenizer.eos_token_id
    with calls_to(type(getattr(pipeline, name))) as calls:
        regenerate(pipeline, trainer.validate()[0])
    calls = [call for call in calls if call.input_ids.max() > end]
    assert len({call.module for call in calls}) == 2  # the trainer's, and the pipeline's
    for call in calls:
        pooled = getattr(call.module, "text_projection", lambda states: states)(call.output.last_hidden_state)
        found = call.output["text_embeds" if family == "sdxl" else "pooler_output"]
        torch.testing.assert_close(found[0], pooled[0, call.input_ids[0].tolist().index(end)])


def test_placeholders_are_whole_words_and_each_has_its_own_tokens(configure, capsys):
    prompts = ["TOK, TOK2 in TOKYO", "一只TOK狗"]
    trainer = nbkit.Trainer(configure(prompt="TOK and TOK2", placeholders=["TOK", "TOK2"], sample_prompts=prompts))
    assert [sample.prompt for sample in trainer.validate()] == ["<s0><s1>, <s2><s3> in TOKYO", "一只<s0><s1>狗"]
    trainer.export()
    assert "Write <s2><s3> for TOK2 in prompts" in capsys.readouterr().out


@pytest.mark.slow
def test_a_kohya_config_adapts_clips_feed_forward_layers_too(model, photos, tmp_path):
    (file := tmp_path / "kohya.toml").write_text(
        'network_module = "networks.lora"\nlearning_rate = 0.05\nmax_train_steps = 2\nresolution = 32\n'
    )
    places = {"model": model("sdxl"), "data": photos, "output": tmp_path / "run", "prompt": "sks"}
    trainer = finished(nbkit.Config.from_file(file, sample_steps=2, sample_prompts="sks", **places))
    layers = {name.partition(".")[0] for name in load_file(trainer.export("kohya")) if name.startswith("lora_te")}
    assert {layer.rpartition("layers_")[2].partition("_")[2] for layer in layers} == {
        *(f"self_attn_{name}_proj" for name in ("q", "k", "v", "out")),
        *("mlp_fc1", "mlp_fc2"),
    }
    assert (
        difference(regenerate(stock_pipeline_with_export(trainer), sample := trainer.gallery[-1]), sample.image).max()
        <= 1
    )
