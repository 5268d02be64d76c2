"""Adapter files as other trainers write them, given to `load_pipeline` and `start_from`."""

import json
import re

import peft
import pytest
import torch
from safetensors.torch import load_file, save_file

import nbkit
from nbkit.adapters.matching import lora_factors
from nbkit.families.opening import open_model
from tests.support.checks import difference, distance, finished, regenerate, stock_pipeline

BLOCK = "mid_block.attentions.0.transformer_blocks.0"
RANKS_AND_ALPHAS = {"attn1.to_q": (4, 4), "attn1.to_k": (4, 4), "attn1.to_v": (1, 8), "attn2.to_q": (2, 0.5)}
QKV = [f"transformer_blocks.0.attn.to_{letter}" for letter in "qkv"]


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def change_of(model, name):
    """What a linear layer's adapters add to its weight."""
    layer = model.get_submodule(name)
    identity = torch.eye(layer.get_base_layer().in_features)
    return (layer(identity) - layer.get_base_layer()(identity)).T


def saved(path, tensors, **metadata):
    save_file({name: torch.as_tensor(tensor).contiguous() for name, tensor in tensors.items()}, path, metadata)
    return path


def kohya_layer(name, outputs, inputs, rank, alpha):
    """Its tensors, and the change that they stand for."""
    down, up = torch.randn(rank, inputs), torch.randn(outputs, rank)
    tensors = {f"{name}.lora_down.weight": down, f"{name}.lora_up.weight": up, f"{name}.alpha": float(alpha)}
    return tensors, up @ down * alpha / rank


@pytest.mark.parametrize("writer", ["kohya", "comfyui", "diffusers"])
def test_each_layer_has_its_own_rank_and_alpha(configure, tmp_path, writer):
    unet, tensors, expected, metadata = stock_pipeline(configure().model).unet, {}, {}, {}
    for ending, (rank, alpha) in RANKS_AND_ALPHAS.items():
        layer = f"{BLOCK}.{ending}"
        name = {
            "kohya": "lora_unet_" + layer.replace(".", "_"),
            "comfyui": f"diffusion_model.middle_block.1.transformer_blocks.0.{ending}",
            "diffusers": f"unet.{layer}",
        }[writer]
        own, expected[layer] = kohya_layer(name, *unet.get_submodule(layer).weight.shape, rank, alpha)
        tensors |= own
    if writer == "diffusers":
        tensors = {
            name.replace("_down", "_A").replace("_up", "_B"): tensors[name] for name in tensors if "lora" in name
        }
        patterns = {"unet.rank_pattern": {"to_v": 1, "attn2.to_q": 2}}
        patterns["unet.alpha_pattern"] = {"to_v": 8, r"^mid.*attn2\.to_q": 0.5}
        metadata = {"lora_adapter_metadata": json.dumps({"unet.r": 4, "unet.lora_alpha": 4, **patterns})}
    path = saved(tmp_path / "resized.safetensors", tensors, **metadata)

    loaded = nbkit.load_pipeline(configure(), lora=path).unet
    trainer = nbkit.Trainer(configure(start_from=path, rank=4, alpha=2))
    weights, factors = trainer.weights(), lora_factors(path, open_model(configure()))
    for layer, change in expected.items():
        down, up = factors[f"unet.{layer}"]
        started = weights[f"unet.{layer}.lora_B.weight"] @ weights[f"unet.{layer}.lora_A.weight"] * 2 / 4
        assert max(distance([found], [change]) for found in (change_of(loaded, layer), started, up @ down)) < 1e-5
    trainer.step()
    assert trainer.weights()[f"unet.{BLOCK}.attn1.to_v.lora_B.weight"][:, 1:].all()
    with pytest.raises(nbkit.Error, match=r"a rank of up to 4, and this run 2\. Set rank to 4"):
        nbkit.Trainer(configure(start_from=path, output=tmp_path / "other"))


@pytest.mark.parametrize(
    "spell", [lambda name: f"diffusion_model.{name}", lambda name: f"lora_unet_{name}".replace(".", "_")]
)
def test_fused_layers_are_split_and_swapped_halves_put_back(configure, tmp_path, spell):
    config = configure("flux-dev")
    width = open_model(config).skeleton("transformer").get_submodule(QKV[0]).in_features
    qkv, of_qkv = kohya_layer(spell("double_blocks.0.img_attn.qkv"), 3 * width, width, 3, 1)
    last, of_last = kohya_layer(spell("final_layer.adaLN_modulation.1"), 2 * width, width, 2, 4)
    loaded = nbkit.load_pipeline(config, lora=saved(tmp_path / "a.safetensors", qkv | last)).transformer
    assert distance([change_of(loaded, layer) for layer in QKV], [of_qkv]) < 1e-5
    assert distance([change_of(loaded, "norm_out.linear")], [of_last[width:], of_last[:width]]) < 1e-5


Z_QKV = [f"transformer.layers.0.attention.to_{letter}" for letter in "qkv"]
# The names that musubi-tuner, ai-toolkit, sd-scripts and ComfyUI know, with the layers that each stands for.
THEIR_NAMES = {
    "klein": {
        "diffusion_model.double_blocks.0.img_attn.qkv": [f"transformer.{layer}" for layer in QKV],
        "lora_unet_single_blocks_0_linear1": ["transformer.single_transformer_blocks.0.attn.to_qkv_mlp_proj"],
        "lora_unet_single_blocks_0_linear2": ["transformer.single_transformer_blocks.0.attn.to_out"],
    },
    "z-image": {
        "diffusion_model.layers.0.attention.qkv": Z_QKV,
        "lora_unet_noise_refiner_0_attention_to_out_0": ["transformer.noise_refiner.0.attention.to_out.0"],
    },
    "anima": {
        "lora_unet_blocks_0_cross_attn_k_proj": ["transformer.transformer_blocks.0.attn2.to_k"],
        "diffusion_model.blocks.0.mlp.layer1": ["transformer.transformer_blocks.0.ff.net.0.proj"],
        "diffusion_model.llm_adapter.blocks.0.cross_attn.k_proj": ["text_conditioner.blocks.0.cross_attn.k_proj"],
    },
    "krea": {
        "lora_unet_blocks_0_attn_wk": ["transformer.transformer_blocks.0.attn.to_k"],
        "diffusion_model.txtfusion.refiner_blocks.0.mlp.up": ["transformer.text_fusion.refiner_blocks.0.ff.up"],
        "transformer.transformer_blocks.0.attn.to_out": ["transformer.transformer_blocks.0.attn.to_out.0"],
    },
}


@pytest.mark.slow
@pytest.mark.parametrize("family", THEIR_NAMES)
def test_the_makers_names_load_beside_a_second_file_and_start_a_run(configure, tmp_path, capsys, family):
    config = configure(family, resolution=16, sample_steps=1)
    opened, tensors, changes = open_model(config), {}, {}
    for name, layers in THEIR_NAMES[family].items():
        component, _, layer = layers[0].partition(".")
        outputs, inputs = opened.skeleton(component).get_submodule(layer).weight.shape
        own, change = kohya_layer(name, outputs * len(layers), inputs, rank=2, alpha=1)
        tensors, changes = tensors | own, changes | dict(zip(layers, change.split(outputs), strict=True))
    path = saved(tmp_path / "theirs.safetensors", tensors)
    pipeline = nbkit.load_pipeline(config, lora=[path, path], strength=[1, -0.25])
    weights = nbkit.Trainer(config.replace(start_from=path)).weights()
    for name, change in changes.items():
        component, _, layer = name.partition(".")
        assert distance([change_of(getattr(pipeline, component), layer)], [0.75 * change]) < 1e-5
        if component == "transformer":
            assert distance([weights[f"{name}.lora_B.weight"] @ weights[f"{name}.lora_A.weight"]], [change]) < 1e-5
    said = capsys.readouterr().out
    assert ("left out: text_conditioner" in said) == (family == "anima") and "train_text_encoder" not in said


A_AND_B, DOWN_AND_UP, XLABS = (
    ".lora_A.weight .lora_B.weight",
    ".lora_down.weight .lora_up.weight",
    ".down.weight .up.weight",
)
ATTENTION, SINGLE = "transformer.transformer_blocks.0.attn", "transformer.single_transformer_blocks.0"
CLIP, T5, QWEN = "encoder.layers.0.self_attn", "encoder.block.0.layer.0.SelfAttention", "layers.0.self_attn"
# A layer's name, its parts' names, and the layers that it stands for. Braces list a stack's.
SPELLINGS = {
    "sdxl": [
        (f"unet._orig_mod.{BLOCK}.attn1.to_q", A_AND_B, f"unet.{BLOCK}.attn1.to_q"),
        (
            f"module.base_model.model.{BLOCK}._orig_mod.attn1.to_k",
            ".lora_A.a.weight .lora_B.a.weight",
            f"unet.{BLOCK}.attn1.to_k",
        ),
        ("lora_unet__orig_mod_middle_block_1_proj_in", DOWN_AND_UP, "unet.mid_block.attentions.0.proj_in"),
        (f"{BLOCK}.attn1.processor.to_out_lora", XLABS, f"unet.{BLOCK}.attn1.to_out.0"),
        (f"unet.{BLOCK}.attn1.processor.to_v_lora", XLABS, f"unet.{BLOCK}.attn1.to_v"),
        (f"unet.{BLOCK}.attn2.to_kv", ".lora_A .lora_B", f"unet.{BLOCK}.attn2.to_{{k,v}}"),
        (f"text_encoder.text_model.{CLIP}.to_out_lora", XLABS, f"text_encoder.{CLIP}.out_proj"),
        (f"text_encoder_2._orig_mod.text_model.{CLIP}.q_proj", A_AND_B, f"text_encoder_2.{CLIP}.q_proj"),
        (f"text_encoders.clip_g.transformer.text_model.{CLIP}.k_proj", DOWN_AND_UP, f"text_encoder_2.{CLIP}.k_proj"),
    ],
    "flux-dev": [
        ("double_blocks.0.processor.qkv_lora1", XLABS, f"{ATTENTION}.to_{{q,k,v}}"),
        ("double_blocks.0.processor.proj_lora2", XLABS, f"{ATTENTION}.to_add_out"),
        ("single_blocks.0.processor.qkv_lora", XLABS, f"{SINGLE}.attn.to_{{q,k,v}}"),
        ("single_blocks.0.processor.proj_lora", XLABS, f"{SINGLE}.proj_out"),
        (f"{ATTENTION}.to_added_qkv", A_AND_B, f"{ATTENTION}.add_{{q,k,v}}_proj"),
        (f"text_encoders.clip_l.transformer.text_model.{CLIP}.q_proj", DOWN_AND_UP, f"text_encoder.{CLIP}.q_proj"),
        (f"text_encoders.t5xxl.transformer.{T5}.q", DOWN_AND_UP, f"text_encoder_2.{T5}.q"),
        ("lora_te3_encoder_block_0_layer_0_SelfAttention_k", DOWN_AND_UP, f"text_encoder_2.{T5}.k"),
        ("lora_te2_encoder_block_0_layer_0_SelfAttention_v", DOWN_AND_UP, f"text_encoder_2.{T5}.v"),
    ],
    "anima": [
        ("net.blocks.0.self_attn.q_proj", A_AND_B, "transformer.transformer_blocks.0.attn1.to_q"),
        ("transformer.blocks.0.self_attn.k_proj", A_AND_B, "transformer.transformer_blocks.0.attn1.to_k"),
        ("pipe.dit.blocks.0.mlp.layer2", A_AND_B, "transformer.transformer_blocks.0.ff.net.2"),
        ("net.llm_adapter.blocks.0.cross_attn.k_proj", A_AND_B, "text_conditioner.blocks.0.cross_attn.k_proj"),
        ("lora_te_layers_0_self_attn_q_proj", DOWN_AND_UP, f"text_encoder.{QWEN}.q_proj"),
        (f"text_encoders.qwen3_06b.transformer.model.{QWEN}.k_proj", A_AND_B, f"text_encoder.{QWEN}.k_proj"),
    ],
    "krea": [
        (f"{ATTENTION}.to_qkv", A_AND_B, f"{ATTENTION}.to_{{q,k,v}}"),
        (
            f"text_encoders.qwen3vl_4b.transformer.model.{QWEN}.q_proj",
            A_AND_B,
            f"text_encoder.language_model.{QWEN}.q_proj",
        ),
    ],
}


def layer_in(pipeline, name):
    component, _, layer = name.partition(".")
    modules = getattr(pipeline, component).named_modules()
    return next(module for each, module in modules if each.removeprefix("text_model.") == layer)


@pytest.mark.parametrize("family", SPELLINGS)
def test_each_spelling_reaches_its_layer_also_after_resizing(configure, tmp_path, capsys, family):
    base, tensors, changes = nbkit.load_pipeline(config := configure(family)), {}, {}
    for name, parts, stack in SPELLINGS[family]:
        start, middles, end = re.fullmatch(r"([^{]*)\{?([^}]*)\}?(.*)", stack).groups()
        shapes = {(layer := start + middle + end): layer_in(base, layer).weight.shape for middle in middles.split(",")}
        rows = [shape[0] for shape in shapes.values()]
        # Its rank is 1, stored as 2, so that resizing loses nothing.
        down, up = torch.randn(1, shapes[layer][1]).repeat(2, 1), torch.randn(sum(rows), 2)
        tensors |= {name + part: tensor for part, tensor in zip(parts.split(), (down, up), strict=True)}
        changes |= zip(shapes, (up @ down).split(rows), strict=True)
    path = saved(tmp_path / "theirs.safetensors", tensors)
    pipeline = nbkit.load_pipeline(config, lora=[path, nbkit.resize_lora(path, 1)], strength=[1, 2])
    for name, change in changes.items():
        assert distance([change_of(layer_in(pipeline, name), "")], [3 * change]) < 1e-5, name
    assert "WARNING" not in capsys.readouterr().out
    pipeline.unload_lora_weights()
    assert not any(hasattr(layer_in(pipeline, name), "base_layer") for name in changes)


def test_ai_toolkits_dora_is_a_dora(configure, tmp_path):
    weight = nbkit.load_pipeline(config := configure()).unet.get_submodule(layer := f"{BLOCK}.attn1.to_q").weight
    tensors, change = kohya_layer(f"unet.{layer}", *weight.shape, 2, 2)
    path = saved(
        tmp_path / "a.safetensors", tensors | {f"unet.{layer}.magnitude": (lengths := torch.rand(len(weight)))}
    )
    expected = torch.nn.functional.normalize(weight + change) * lengths[:, None] - weight
    assert distance([change_of(nbkit.load_pipeline(config, lora=path).unet, layer)], [expected]) < 1e-5
    with pytest.raises(nbkit.Error, match='Set adapter to "dora"'):
        nbkit.Trainer(config.replace(start_from=path))


def test_differences_and_second_names_count_and_the_rest_is_named(configure, tmp_path, capsys):
    base = nbkit.load_pipeline(config := configure("flux-dev")).transformer
    width, block = base.inner_dim, "diffusion_model.double_blocks.0"
    qkv, of_qkv = kohya_layer(f"{block}.img_attn.qkv", 3 * width, width, 2, 1)
    query, of_query = kohya_layer(f"{ATTENTION}.to_q", width, width, 3, 3)
    copy = {key.replace(f"{block}.img_attn.", "lora_unet_double_blocks_0_img_attn_"): qkv[key] for key in qkv}
    whole, biases, norm = torch.randn(4 * width, width), torch.randn(3 * width), torch.randn(width)
    tensors = qkv | query | {key: torch.as_tensor(tensor).clone() for key, tensor in copy.items()}
    tensors |= {f"{block}.img_mlp.0.diff": whole, f"{block}.img_attn.qkv.diff_b": biases}
    tensors |= {f"{block}.img_attn.norm.key_norm.scale.diff": norm, f"{ATTENTION}.norm_q.weight": norm * 2}
    tensors |= {
        f"{ATTENTION}.to_add_out.lokr_w1": torch.ones(1, 1),
        f"{ATTENTION}.to_add_out.lokr_w2": torch.eye(width),
    }
    tensors |= {f"{block}.img_attn.qkv.gate": torch.ones(1), "lora_unet_nowhere.diff_b": torch.ones(width)}
    loaded = nbkit.load_pipeline(config, lora=saved(tmp_path / "a.safetensors", tensors), strength=0.5).transformer
    new, old = (model.transformer_blocks[0].attn for model in (loaded, base))
    for found, expected in [
        (change_of(new, "to_q"), of_qkv[:width] + of_query),
        (change_of(new, "to_add_out"), torch.eye(width)),
        (change_of(loaded, "transformer_blocks.0.ff.net.0.proj"), whole),
        (new.to_v.bias - old.to_v.bias, biases[-width:]),
        (new.norm_k.weight - old.norm_k.weight, norm),
        (new.norm_q.weight - old.norm_q.weight, norm * 2 - old.norm_q.weight),
    ]:
        assert distance([found], [expected / 2]) < 1e-5
    assert f"into this model: {block}.img_attn.qkv.gate, lora_unet_nowhere.diff_b." in capsys.readouterr().out


def test_a_folder_that_peft_saved_has_its_strength(configure, tmp_path):
    settings = peft.LoraConfig(r=2, lora_alpha=6, use_rslora=True, target_modules=["to_v"], init_lora_weights=False)
    (theirs := peft.get_peft_model(stock_pipeline(configure().model).unet, settings)).save_pretrained(tmp_path / "peft")
    weights, layer = nbkit.Trainer(configure(start_from=tmp_path / "peft")).weights(), f"{BLOCK}.attn1.to_v"
    started = weights[f"unet.{layer}.lora_B.weight"] @ weights[f"unet.{layer}.lora_A.weight"]
    loaded = change_of(nbkit.load_pipeline(configure(), lora=tmp_path / "peft").unet, layer)
    assert distance([started, loaded], [change_of(theirs.base_model.model, layer)] * 2) < 1e-5


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("sdxl", {"adapt_convolutions": True, "placeholders": "sks"}),
        ("flux-dev", {"adapter": "dora", "target_layers": ["to_q", "to_v", "proj_mlp", "norm_out.linear"]}),
    ],
)
def test_a_run_starts_from_the_kohya_export(configure, tmp_path, capsys, family, settings):
    first = finished(config := configure(family, steps=2, alpha=3, train_text_encoder=True, **settings))
    second = nbkit.Trainer(config.replace(output=tmp_path / "next", start_from=first.export("kohya")))
    torch.testing.assert_close(second.weights(), first.weights(), rtol=1e-5, atol=1e-6)
    assert "left out" not in capsys.readouterr().out


@pytest.mark.slow
def test_layers_that_are_left_out_can_be_kept_as_the_note_says(configure, tmp_path, capsys):
    layers = ["to_q", "ff.net.0.proj", "attn2.to_out.0"]
    path = finished(configure(steps=1, target_layers=layers, train_text_encoder=True)).export("kohya")
    nbkit.Trainer(configure(output=tmp_path / "next", start_from=path, target_layers=["to_q"]))
    assert "add attn2.to_out.0, ff.net.0.proj to target_layers, and set train_text_encoder" in capsys.readouterr().out


def test_several_files_add_up_each_at_its_strength(configure, tmp_path):
    shape = (
        open_model(config := configure()).skeleton("unet").get_submodule(layer := f"{BLOCK}.attn1.to_q").weight.shape
    )
    (first, of_first), (second, of_second) = (kohya_layer(f"unet.{layer}", *shape, rank, 1) for rank in (2, 3))
    files = [saved(tmp_path / "a.safetensors", first), str(saved(tmp_path / "b.safetensors", second))]
    for lora, strength, expected in [
        (files, [1.0, -0.5], of_first - 0.5 * of_second),
        (files[1], 0.25, 0.25 * of_second),
        (files, 2, 2 * (of_first + of_second)),
    ]:
        pipeline = nbkit.load_pipeline(config, lora=lora, strength=strength)
        assert distance([change_of(pipeline.unet, layer)], [expected]) < 1e-5
    pipeline.set_adapters(pipeline.get_active_adapters()[0])
    assert distance([change_of(pipeline.unet, layer)], [of_first]) < 1e-5
    for lora, strength, message in [
        (files, [1], "1 strengths for 2 files"),
        (files, "1", "cannot be '1'"),
        (3, 1, "not 3"),
    ]:
        with pytest.raises(nbkit.Error, match=message):
            nbkit.load_pipeline(config, lora=lora, strength=strength)


def test_a_strength_reaches_the_text_encoder(configure):
    trainer = finished(configure(steps=2, train_text_encoder=True, learning_rate=0.1))
    (sample,) = trainer.draw("a toy", strengths=[0.5])
    pipeline = nbkit.load_pipeline(trainer.config, lora=trainer.export("kohya"), strength=0.5)
    assert difference(regenerate(pipeline, sample), sample.image).max() <= 1


def test_a_file_that_cannot_be_used_is_refused_for_its_reason(configure, tmp_path):
    width = open_model(config := configure()).skeleton("unet").get_submodule(f"{BLOCK}.attn1.to_q").in_features
    good, _ = kohya_layer(name := f"lora_unet_{BLOCK}.attn1.to_q".replace(".", "_"), width, width, 2, 2)
    for number, (tensors, message) in enumerate(
        [
            (kohya_layer(name, width, 7, 2, 2)[0], rf"is \[{width}, 7\], where the model has .* is for sdxl_base"),
            (kohya_layer("lora_unet_double_blocks_0_img_attn_qkv", 6, 2, 2, 2)[0], "layers that the model lacks"),
            (good | {f"{name}.lora_up.weight": torch.full((width, 2), torch.nan)}, "not finite"),
            (good | {f"{name}.lora_up.weight": torch.ones(width, 3)}, "make no whole layer"),
            ({f"{name}.lora_up.weight": torch.ones(width, 2)}, "make no whole layer"),
            (good | {f"{name}.lora_up.other.weight": torch.ones(width, 2)}, "holds two adapters"),
            (good | {f"{name}.dora_scale": torch.ones(1, width)}, "a magnitude for each input"),
            ({f"{name}.oft_blocks": torch.ones(2, 2, 2)}, "such as lora_unet_mid.*oft_blocks"),
        ]
    ):
        path = saved(tmp_path / f"{number}.safetensors", tensors, ss_base_model_version="sdxl_base_v1-0")
        with pytest.raises(nbkit.Error, match=message):
            nbkit.load_pipeline(config, lora=path)
        with pytest.raises(nbkit.Error, match=message):
            nbkit.Trainer(config.replace(start_from=path))
    assert not (tmp_path / "run").exists()


def test_an_ending_that_also_names_a_container_adapts_the_linear_layers(configure, monkeypatch):
    from diffusers.models.transformers.transformer_flux import FluxSingleTransformerBlock

    def with_a_container(block, *args, stock=FluxSingleTransformerBlock.__init__, **kwargs):
        stock(block, *args, **kwargs)
        block.to_add_out = torch.nn.ModuleList()

    monkeypatch.setattr(FluxSingleTransformerBlock, "__init__", with_a_container)
    trainer = finished(config := configure("flux-dev", steps=1, target_layers=["to_add_out"]))
    (pipeline := stock_pipeline(config.model)).load_lora_weights(path := trainer.export())
    loaded = peft.get_peft_model_state_dict(pipeline.transformer, adapter_name="default_0")
    assert {f"transformer.{name}" for name in loaded} == load_file(path).keys()
    with pytest.raises(nbkit.Error, match="something other than a linear or convolution layer"):
        nbkit.Trainer(config.replace(target_layers=["to_out"]))
