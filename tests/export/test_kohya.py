import json
import re
from unittest.mock import patch

import pytest
import torch
from diffusers.loaders import Flux2LoraLoaderMixin
from safetensors import safe_open
from safetensors.torch import load_file

import nbkit
from nbkit.export.whole_model import in_original_layout
from nbkit.families.opening import open_model
from nbkit.families.sd.model import SD1, SD2
from nbkit.families.text import clip_key
from nbkit.loading.layouts import FilePart
from nbkit.loading.weight_file import WeightFile
from tests.support.checks import difference, finished, regenerate, same_bits, stock_pipeline, stock_pipeline_with_export
from tests.support.recipes import WITH_QWEN

EVERY_FLUX_KIND = ["to_q", "to_v", "add_k_proj", "proj_mlp", "proj_out", "norm_out.linear", "norm1.linear", "ff.net.2"]
DOTTED = {"Z-Image": "diffusion_model", "FLUX 3 klein": "diffusion_model", "Qwen-Image 2.1": "transformer"}


def weights_by_kohyas_names(config, pipeline):
    family, weights = open_model(config), {}
    is_sd = family.layout in (SD1, SD2)
    denoiser = getattr(pipeline, family.denoiser)
    part = FilePart(("",), family.layout.parts[family.denoiser].key_of)
    if prefix := DOTTED.get(family.title):
        is_native = family.title == "FLUX 3 klein"
        tensors = in_original_layout(denoiser, part, denoiser.config) if is_native else denoiser.state_dict()
        return {f"{prefix}.{key.removesuffix('.weight')}": item for key, item in tensors.items()}
    named = {"lora_unet": denoiser.state_dict() if is_sd else in_original_layout(denoiser, part, denoiser.config)}
    for number, name in enumerate((each.name for each in family.text_encoders if each.target_layers), start=1):
        named["lora_te" + str(number) * (not is_sd)] = in_original_layout(
            getattr(pipeline, name), FilePart(("",), clip_key), {}
        )
    for prefix, tensors in named.items():
        weights |= {
            f"{prefix}_{key[:-7].replace('.', '_')}": item for key, item in tensors.items() if key.endswith(".weight")
        }
    return weights


def patched(weight, lora, name):
    """The rule of ComfyUI 0.3.64 and Forge. A DoRA's rows are divided by their norms before the update."""
    parts = ("down", "up") if f"{name}.lora_up.weight" in lora else "AB"
    down, up = (lora.pop(f"{name}.lora_{part}.weight").float() for part in parts)
    update = (up.flatten(1) @ down.flatten(1)).view_as(weight) * lora.pop(f"{name}.alpha", len(down)) / len(down)
    if (scale := lora.pop(f"{name}.dora_scale", None)) is None:
        return weight + update
    assert scale.shape == (len(weight), *[1] * (weight.ndim - 1))
    return (weight + update) * scale.float() / weight.flatten(1).norm(dim=1).view_as(scale)


@pytest.mark.parametrize(
    ("family", "adapter", "layers"),
    [
        ("sd1", "lora", {"adapt_convolutions": True}),
        pytest.param("sdxl", "dora", {"adapt_convolutions": True}, marks=pytest.mark.slow),
        ("flux-dev", "lora", {}),
        pytest.param("flux-schnell", "dora", {"target_layers": EVERY_FLUX_KIND}, marks=pytest.mark.slow),
        *(pytest.param(family, "dora", {"train_text_encoder": False}, marks=pytest.mark.slow) for family in WITH_QWEN),
    ],
)
def test_patched_weights_equal_the_merged_ones(configure, family, layers, adapter):
    settings = {"adapter": adapter, "alpha": 3, "steps": 3, "learning_rate": 0.03, "train_text_encoder": True}
    trainer = finished(configure(family, **settings | layers))
    pipeline = stock_pipeline_with_export(trainer)
    pipeline.fuse_lora(components=list(pipeline.get_list_adapters()))
    pipeline.unload_lora_weights()
    base, merged = (
        weights_by_kohyas_names(trainer.config, each) for each in (stock_pipeline(trainer.config.model), pipeline)
    )
    for precision, tolerance in (("fp32", 1e-5), ("fp16", 2e-3)):
        lora = load_file(trainer.export("kohya", precision=precision))
        assert {tensor.itemsize * 8 for tensor in lora.values()} == {int(precision[2:])}
        for name, weight in base.items():
            is_adapted = lora.keys() & {f"{name}.lora_up.weight", f"{name}.lora_B.weight"}
            result = patched(weight, lora, name) if is_adapted else weight
            torch.testing.assert_close(result, merged[name], rtol=tolerance, atol=tolerance)
        assert not lora


@pytest.mark.parametrize(
    ("family", "names"),
    [
        (
            "sd2",
            [
                "lora_unet_down_blocks_1_attentions_0_transformer_blocks_0_attn2_to_out_0",
                "lora_te_text_model_encoder_layers_0_self_attn_q_proj",
            ],
        ),
        (
            "sdxl",
            [
                "lora_unet_input_blocks_3_1_transformer_blocks_0_attn1_to_q",
                "lora_te2_text_model_encoder_layers_1_self_attn_out_proj",
            ],
        ),
        (
            "flux-dev",
            [
                "lora_unet_double_blocks_0_txt_attn_qkv",
                "lora_unet_single_blocks_0_linear1",
                "lora_te1_text_model_encoder_layers_0_self_attn_k_proj",
            ],
        ),
    ],
)
def test_layers_have_the_names_that_sd_scripts_gives_them(configure, family, names):
    lora = load_file(finished(configure(family, steps=1, train_text_encoder=True)).export("kohya"))
    assert {f"{name}.lora_up.weight" for name in names} <= lora.keys()


def layers_of(blocks, layers):
    return {f"lora_unet_{block}_0_{layer}" for block in blocks.split() for layer in layers.split()}


# Every default layer of a tiny model, as ComfyUI 0.29 names it.
IN_COMFYUI = {
    "klein": layers_of("single_blocks", "linear1 linear2")
    | layers_of("double_blocks", "img_attn_qkv img_attn_proj img_mlp_0 img_mlp_2")
    | layers_of("double_blocks", "txt_attn_qkv txt_attn_proj txt_mlp_0 txt_mlp_2"),
    # InvokeAI recognises these too.
    "z-image": {
        f"diffusion_model.{block}.0.{layer}"
        for block in ("layers", "noise_refiner", "context_refiner")
        for layer in (
            *(f"attention.to_{end}" for end in ("q", "k", "v", "out.0")),
            *(f"feed_forward.w{n}" for n in "123"),
        )
    },
    "anima": layers_of("blocks", "self_attn_q_proj self_attn_k_proj self_attn_v_proj self_attn_output_proj mlp_layer1")
    | layers_of("blocks", "cross_attn_q_proj cross_attn_k_proj cross_attn_v_proj cross_attn_output_proj mlp_layer2"),
    "krea": layers_of(
        "blocks txtfusion_layerwise_blocks txtfusion_refiner_blocks",
        "attn_wq attn_wk attn_wv attn_wo attn_gate mlp_gate mlp_up mlp_down",
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "version"), [("klein", "flux_2_klein_4b"), ("z-image", "z_image"), ("anima", "anima"), ("krea", "krea2")]
)
def test_every_layer_has_comfyuis_name_and_a_run_starts_from_both_exports(configure, tmp_path, capsys, family, version):
    trainer = finished(config := configure(family, steps=1, alpha=3, resolution=16, sample_steps=1))
    with safe_open(trainer.export("kohya"), "pt") as file:
        assert {re.sub(r"\.(alpha|lora_.*)", "", name) for name in file.offset_keys()} == IN_COMFYUI[family]
        assert file.metadata()["ss_base_model_version"] == version
        assert family != "klein" or file.metadata()["modelspec.architecture"] == "Flux.2-klein-4b/lora"
    for format in ("kohya", "diffusers"):
        second = nbkit.Trainer(config.replace(output=tmp_path / format, start_from=trainer.export(format)))
        torch.testing.assert_close(second.weights(), trainer.weights())
    assert "left out" not in (said := capsys.readouterr().out) and "take it too: Forge Neo, InvokeAI" in said


@pytest.mark.parametrize(
    ("family", "blocks", "layers"),
    [
        # InvokeAI takes no name with underscores for dots. Only an edit trains the blocks for references.
        (
            "flux3",
            "diffusion_model.txt_mode_blocks.0 diffusion_model.content_mode_blocks.image.0 "
            "diffusion_model.single_blocks.0",
            "q_proj k_proj v_proj attn_out mlp_in mlp_out",
        ),
        # ComfyUI fuses two of them unless the model is a GGUF file, and only these names reach both.
        (
            "qwen-image",
            "transformer.transformer_blocks.0 transformer.transformer_blocks.1",
            "attn.to_q attn.to_k attn.to_v attn.to_out.0 img_mlp.gate_layer img_mlp.proj img_mlp.out",
        ),
    ],
    ids=["flux3", "qwen-image"],
)
def test_one_file_has_the_names_that_every_tool_takes(configure, capsys, family, blocks, layers):
    trainer = finished(config := configure(family, steps=2, alpha=3, learning_rate=0.1))
    names = {f"{block}.{layer}" for block in blocks.split() for layer in layers.split()}
    path = trainer.export("kohya")
    assert load_file(path).keys() == {f"{x}.lora_{y}.weight" for x in names for y in "AB"}
    assert "InvokeAI, diffusers." in capsys.readouterr().out
    (sample,), pipeline = trainer.validate(), stock_pipeline(config.model)
    assert difference(regenerate(pipeline, sample), sample.image).max() > 1
    # The FLUX 3 that an older release borrows has FLUX.2's LoRA loader.
    is_borrowed = family == "flux3" and isinstance(pipeline, Flux2LoraLoaderMixin)
    pipeline.load_lora_weights(trainer.export() if is_borrowed else path)
    for each in (pipeline, nbkit.load_pipeline(config, lora=path)):
        assert difference(regenerate(each, sample), sample.image).max() <= 1


@pytest.mark.slow
def test_load_pipeline_reads_it_too(configure):
    trainer = finished(configure("sdxl", alpha=5, steps=3, learning_rate=0.03))
    (sample,) = trainer.validate()
    assert (
        difference(
            regenerate(nbkit.load_pipeline(trainer.config, lora=trainer.export("kohya")), sample), sample.image
        ).max()
        <= 1
    )


def test_metadata_names_the_model_the_trigger_and_the_settings_and_no_path(configure, tmp_path):
    trainer = finished(configure("sdxl", steps=1, alpha=1))
    with safe_open(trainer.export("kohya"), "pt") as file:
        metadata = file.metadata()
    expected = {"ss_base_model_version": "sdxl_base_v1-0", "ss_network_dim": "2", "ss_network_alpha": "1.0"}
    expected |= {"modelspec.architecture": "stable-diffusion-xl-v1-base/lora", "modelspec.trigger_phrase": "sks toy"}
    assert metadata.items() >= expected.items()
    assert trainer.config.model.endswith("/" + metadata["ss_sd_model_name"])
    assert json.loads(metadata["nbkit"])["settings"]["learning_rate"] == 1e-2
    for path in (trainer.export("kohya"), trainer.export()):
        assert str(tmp_path.parent).encode() not in path.read_bytes()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "keys"), [("sd1", {"emb_params": "clip_l"}), ("sdxl", {"clip_l": "clip_l", "clip_g": "clip_g"})]
)
def test_each_placeholder_gets_an_embedding_of_its_own_name(configure, capsys, family, keys):
    prompt = "TOK and ../b"
    trainer = finished(configure(family, steps=1, prompt=prompt, sample_prompts=prompt, placeholders=["TOK", "../b"]))
    path, plain = trainer.export("kohya"), trainer.export()
    assert "embedding:TOK in ComfyUI" in capsys.readouterr().out
    rows = load_file(plain.with_stem(f"{plain.stem}_emb"))
    for name, part in (("TOK", slice(0, 2)), ("___b", slice(2, 4))):
        embedding = load_file(path.with_name(f"{path.stem}-embeddings") / f"{name}.safetensors")
        assert same_bits(embedding, {key: rows[source][part] for key, source in keys.items()})
    (sample,) = trainer.validate()
    assert difference(regenerate(nbkit.load_pipeline(trainer.config, lora=path), sample), sample.image).max() <= 1


@pytest.mark.slow
def test_any_step_of_the_gallery_exports_also_from_a_branch(configure, tmp_path):
    trainer = finished(config := configure(sample_every=2, steps=4, resolution=16, sample_steps=2))
    branch = nbkit.Trainer(config.replace(output=tmp_path / "branch", branch_from=config.output))
    assert trainer.gallery.steps == [0, 2, 4]
    for sample in trainer.gallery[1:]:
        paths = [trainer.export("kohya", step=sample.step), branch.export(step=sample.step, precision="fp16")]
        assert [path.name for path in paths] == [
            f"run-step-{sample.step:06}-kohya.safetensors",
            f"branch-step-{sample.step:06}-fp16.safetensors",
        ]
        for path in paths:
            assert difference(regenerate(nbkit.load_pipeline(config, lora=path), sample), sample.image).max() <= 1
    for arguments, message in [
        ({"step": 0}, "before training"),
        ({"step": "2"}, "cannot be '2'"),
        ({"precision": "fp8"}, "cannot be in"),
    ]:
        with pytest.raises(nbkit.Error, match=message):
            trainer.export(**arguments)


def test_a_dora_opens_the_base_weights_once(configure):
    trainer = finished(configure(adapter="dora", steps=1))
    with patch("nbkit.loading.published.WeightFile", wraps=WeightFile) as opened:
        trainer.export("kohya")
    assert opened.call_count == 1
