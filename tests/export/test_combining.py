"""Resizing and merging LoRAs."""

import re

import pytest
import torch
from safetensors.torch import load_file, save_file

import nbkit
from nbkit.__main__ import main
from nbkit.adapters.matching import lora_factors
from nbkit.families.opening import open_model
from tests.support.checks import difference, distance, finished, regenerate, snapshot, stock_pipeline


def lora(path, name="lora_unet_a", singular_values=(4.0, 2.0, 1.0), width=8, **more):
    """One layer, whose change is diagonal and has a scale of a half."""
    rank = len(singular_values)
    down, up = torch.eye(rank, width), torch.eye(width, rank) * 2 * torch.tensor(singular_values)
    parts = {"lora_down.weight": down, "lora_up.weight": up, "alpha": torch.tensor(rank / 2), **more}
    save_file({f"{name}.{part}": tensor.half() for part, tensor in parts.items()}, path)
    return path


def changes(path, config):
    factors = lora_factors(path, open_model(config))
    return {name: up.flatten(1) @ down.flatten(1) for name, (down, up) in sorted(factors.items())}


def test_resizing_keeps_the_largest_singular_values_and_says_what_is_lost(tmp_path, capsys):
    assert main(["resize", str(lora(tmp_path / "a.safetensors", singular_values=(1.0, 4.0, 2.0))), "--rank", "2"]) == 0
    *_, report, path = capsys.readouterr().out.splitlines()
    down, up, alpha = (
        load_file(path)[f"lora_unet_a.{part}"] for part in ("lora_down.weight", "lora_up.weight", "alpha")
    )
    assert path == str(tmp_path / "a-rank-2.safetensors") and (len(down), alpha, up.dtype) == (2, 2, torch.float16)
    assert distance([up.float() @ down.float()], [torch.tensor([0.0, 4, 2, 0, 0, 0, 0, 0]).diag()]) < 1e-3
    assert f"lost is {1 / 21**0.5:.1%}" in report


@pytest.mark.slow
@pytest.mark.parametrize("format", ["diffusers", "kohya"])
def test_a_merge_is_the_sum_and_its_resizing_loses_what_it_says(configure, tmp_path, capsys, format):
    first = finished(config := configure(steps=2, alpha=5, adapt_convolutions=True, train_text_encoder=True))
    second = finished(configure(output=tmp_path / "other", steps=2, seed=1, rank=3, placeholders="sks"))
    # The second is always in diffusers' format, whose names for SD's layers are kohya's but for the spelling.
    files = [first.export(format), second.export()]
    merged = nbkit.merge_loras(files, tmp_path / "new/merged.safetensors", strength=[1, -0.5])
    of_first, of_second = (changes(path, config) for path in files)
    expected = {name: change - 0.5 * of_second.get(name, 0) for name, change in of_first.items()}
    assert distance(changes(merged, config), expected) < 1e-5

    (sample,) = second.validate()
    together = regenerate(nbkit.load_pipeline(config, files, strength=[1, -0.5]), sample)
    assert difference(regenerate(nbkit.load_pipeline(config, merged), sample), together).max() <= 1
    if format == "diffusers":
        (stock := stock_pipeline(config.model)).load_lora_weights(merged)
        name = next(name for name in expected if "conv1" in name)
        found = stock.unet.get_submodule(name.removeprefix("unet.")).get_delta_weight("default_0")
        assert distance([found], [expected[name]]) < 1e-5

    assert main(["merge", *map(str, files), "--strength", "1", "-0.5", "--rank", "1", "--output", str(merged)]) == 0
    lost = float(re.search(r"lost is ([\d.]+)%", capsys.readouterr().out)[1]) / 100
    assert lost > 0.05 and distance(changes(merged, config), expected) == pytest.approx(lost, abs=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("family", ["klein", "anima"])
def test_two_halves_merged_and_resized_generate_as_the_whole(configure, tmp_path, family):
    trainer = finished(config := configure(family, steps=2, alpha=5, learning_rate=0.1, resolution=16))
    base, sample = trainer.draw("a toy", strengths=[0, 1])
    assert difference(base.image, sample.image).max() > 4
    # In kohya's format, queries, keys and values are one layer of three times the rank.
    for format, rank in (("kohya", 6), ("diffusers", 2)):
        merged = nbkit.merge_loras([trainer.export(format)] * 2, tmp_path / f"{format}.safetensors", [0.25, 0.75])
        path = nbkit.resize_lora(merged, rank if family == "klein" else 2)
        assert difference(regenerate(nbkit.load_pipeline(config, path), sample), sample.image).max() <= 1
    (pipeline := stock_pipeline(config.model)).load_lora_weights(path)
    assert difference(regenerate(pipeline, sample), sample.image).max() <= 1


def test_a_mistake_is_named_and_no_file_is_harmed(tmp_path):
    first, second, new = lora(tmp_path / "a.safetensors"), lora(tmp_path / "b.safetensors"), tmp_path / "c.safetensors"
    wide = lora(tmp_path / "wide.safetensors", width=9)
    dotted = lora(tmp_path / "dotted.safetensors", name="transformer.b")
    makers = lora(tmp_path / "makers.safetensors", name="lora_unet_input_blocks_4_1_proj_in")
    diffusers = lora(tmp_path / "diffusers.safetensors", name="lora_unet_down_blocks_1_attentions_0_proj_in")
    dora = lora(tmp_path / "dora.safetensors", dora_scale=torch.ones(8, 1))
    save_file({"a.lokr_w1": torch.ones(2, 2), "a.lokr_w2": torch.ones(2, 2)}, lokr := tmp_path / "lokr.safetensors")
    earlier = nbkit.resize_lora(first, 2)
    (link := tmp_path / "link.safetensors").symlink_to(earlier)
    before = snapshot(tmp_path)
    for function, arguments, message in [
        (nbkit.resize_lora, (earlier, 1, link), "also an input"),
        (nbkit.resize_lora, (first, 2, second), "exists, and is left as it is"),
        (nbkit.resize_lora, (first, 3), "a rank of 3 already"),
        (nbkit.resize_lora, (first, 0), "rank cannot be 0"),
        (nbkit.resize_lora, (first, 2, tmp_path), "ends in .safetensors"),
        (nbkit.resize_lora, (first, 2, first / "c.safetensors"), "Cannot write"),
        (nbkit.resize_lora, (lokr, 1), "is a LoKr"),
        (nbkit.merge_loras, ([first, second], second), "also an input"),
        (nbkit.merge_loras, ([first, wide], new), "for different models"),
        (nbkit.merge_loras, ([first, dotted], new), "in different ways"),
        (nbkit.merge_loras, ([makers, diffusers], new), "in different ways"),
        (nbkit.merge_loras, ([first, dora], new), "a DoRA's magnitudes"),
        (nbkit.merge_loras, ([], new), "nothing to merge"),
    ]:
        with pytest.raises(nbkit.Error, match=message):
            function(*arguments)
    assert snapshot(tmp_path) == before
