import pickle

import diffusers
import pytest
import torch
from diffusers.loaders import single_file_utils
from safetensors.torch import load_file, save_file

import nbkit
from nbkit.export.whole_model import in_original_layout
from nbkit.families.flux.model import FLUX_DEV
from nbkit.families.opening import open_model
from nbkit.families.sd.model import SD1, SDXL
from nbkit.loading.layouts import FilePart, rewritten, vae_key
from nbkit.loading.single_file import SingleFile
from tests.support.checks import (
    HAS_KAGGLES_VERSIONS,
    difference,
    files_that_hold,
    finished,
    regenerate,
    same_bits,
    stock_pipeline,
)
from tests.support.hub import TOKEN

FP8 = torch.float8_e4m3fn


@pytest.mark.parametrize("family", ["sd1", "sd2", "sdxl"])
def test_diffusers_reads_the_original_layout_as_nbkit_does(model, original, family):
    pipeline, tensors = stock_pipeline(model(family)), original(family)
    assert same_bits(
        single_file_utils.convert_ldm_unet_checkpoint(tensors, pipeline.unet.config), pipeline.unet.state_dict()
    )
    assert same_bits(
        single_file_utils.convert_ldm_vae_checkpoint(tensors, pipeline.vae.config), pipeline.vae.state_dict()
    )
    encoders = [(pipeline.text_encoder, "cond_stage_model.model." * (family == "sd2"))]
    encoders += [(pipeline.text_encoder_2, "conditioner.embedders.1.model.")] if family == "sdxl" else []
    for encoder, prefix in encoders:
        if prefix:
            converted = single_file_utils.convert_open_clip_checkpoint(encoder, tensors, prefix)
        else:
            converted = single_file_utils.convert_ldm_clip_checkpoint(tensors)
        assert same_bits(
            *(
                {name.removeprefix("text_model."): item for name, item in each.items()}
                for each in (converted, encoder.state_dict())
            )
        )


def test_diffusers_reads_fluxs_original_layout_as_nbkit_does():
    """Its converter needs the published width, so each weight here is one column of distinct numbers."""
    with torch.device("meta"):
        flux = diffusers.FluxTransformer2DModel(num_layers=2, num_single_layers=2, guidance_embeds=True)
    for name, parameter in list(flux.named_parameters()):
        layer, _, attribute = name.rpartition(".")
        setattr(
            flux.get_submodule(layer),
            attribute,
            torch.nn.Parameter(torch.rand(len(parameter), *[1] * (parameter.ndim - 1))),
        )
    tensors = in_original_layout(flux, FLUX_DEV.parts["transformer"], {})
    assert same_bits(single_file_utils.convert_flux_transformer_checkpoint_to_diffusers(tensors), flux.state_dict())


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("sd1", {"train_text_encoder": True}),
        ("sd2", {"prediction_type": "v_prediction"}),
        ("sdxl", {"precision": "fp16", "adapter": "dora"}),
        ("flux-dev", {"precision": "fp16"}),
        ("flux-schnell", {"base_weights": "nf4"}),
    ],
)
def test_a_single_file_trains_to_the_same_bits_as_its_folder(
    from_file, uninterrupted, model, model_copy, family, settings
):
    # Everything that the file has must come from the file.
    settings = settings | {"steps": 1, "resolution": 16, "sample_steps": 1}
    config = from_file(family, components_from=model(family, seed=1), **settings)
    (sample,) = (trainer := finished(config)).validate()
    expected = uninterrupted(model=aligned(model_copy(family)), **settings)
    assert same_bits(trainer.weights(), expected.weights())
    assert difference(sample.image, expected.validate()[0].image).max() == 0


def aligned(folder):
    """On a CPU a folder's weights are used where the file is mapped, and a matmul's last bit depends on alignment."""
    for path in folder.glob("*/*.safetensors"):
        content = path.read_bytes()
        start = 8 + int.from_bytes(content[:8], "little")
        header = content[8:start] + b" " * (-start % 64)
        path.write_bytes(len(header).to_bytes(8, "little") + header + content[start:])
    return folder


def bare_transformer(tensors):
    prefix = "model.diffusion_model."
    return {key.removeprefix(prefix): tensor for key, tensor in tensors.items() if key.startswith(prefix)}


@pytest.mark.parametrize("scale_name", [None, "scale_weight", "weight_scale"])
def test_fp8_files(from_file, original, model, scale_name):
    tensors = bare_transformer(original("flux-dev"))
    for key in [key for key, tensor in tensors.items() if tensor.ndim == 2]:
        rows = tensors[key].abs().amax(dim=1, keepdim=True)
        scale = {None: torch.tensor(1.0), "scale_weight": rows.max() / 448, "weight_scale": rows / 448}[scale_name]
        tensors[key] = (tensors[key] / scale).to(FP8)
        if scale_name:
            tensors |= {key[:-6] + scale_name: scale, key[:-6] + "scale_input": torch.tensor(3.0)}
    loaded = nbkit.load_pipeline(from_file("flux-dev", tensors)).transformer.state_dict()
    for name, expected in stock_pipeline(model("flux-dev")).transformer.state_dict().items():
        torch.testing.assert_close(loaded[name], expected, rtol=2**-4, atol=2**-10)
    tensors["img_in.weight_scale_inv"] = torch.ones(2, 2)
    with pytest.raises(nbkit.Error, match="scales its fp8 weights in a way that nbkit does not know"):
        nbkit.load_pipeline(from_file("flux-dev", tensors))


# A few tensors of each family's published file, beyond the layers that test_kohya.py names.
PUBLISHED_KEYS = {
    "klein": "img_in.weight time_in.in_layer.weight double_stream_modulation_img.lin.weight "
    "single_stream_modulation.lin.weight single_blocks.0.norm.key_norm.scale final_layer.adaLN_modulation.1.weight",
    "z-image": "x_embedder.weight cap_pad_token layers.0.attention.k_norm.weight final_layer.linear.weight",
    "anima": "net.x_embedder.proj.1.weight net.t_embedder.1.linear_1.weight net.t_embedding_norm.weight "
    "net.blocks.0.adaln_modulation_mlp.2.weight net.llm_adapter.blocks.0.cross_attn.q_proj.weight",
    "krea": "first.weight tproj.1.weight txtmlp.0.scale txtfusion.projector.weight blocks.0.mod.lin "
    "blocks.0.attn.qknorm.knorm.scale blocks.0.prenorm.scale last.modulation.lin",
    "flux3": "emb_in.image_cond.weight content_mode_blocks.image.0.attn_out.weight single_blocks.0.q_proj.weight "
    "single_stream_modulations.txt.lin.weight txt_mode_blocks.0.mlp_in.weight single_blocks.0.norm.key_norm.scale",
    "qwen-image": "transformer_blocks.0.img_mlp.gate_up.weight txt_in.text_norm.weight modulation.1.weight",
}


@pytest.mark.slow
@pytest.mark.each_version
@pytest.mark.parametrize("family", PUBLISHED_KEYS)
def test_comfyuis_files_load_as_they_are_and_in_scaled_fp8(from_file, original, model, capsys, family):
    tensors = bare_transformer(original(family)) or original(family)
    assert set(PUBLISHED_KEYS[family].split()) <= tensors.keys()
    stock, elsewhere = stock_pipeline(model(family)), model(family, seed=1)

    def check(tensors, **tolerance):
        loaded = nbkit.load_pipeline(from_file(family, tensors, components_from=elsewhere))
        for name in {"transformer", "text_conditioner"} & stock.components.keys():
            found, expected = (getattr(pipeline, name).state_dict() for pipeline in (loaded, stock))
            torch.testing.assert_close(found, expected, **tolerance)

    check(tensors, rtol=0, atol=0)
    for key in [key for key, tensor in tensors.items() if tensor.ndim == 2 and key.endswith(".weight")]:
        scale, layer = tensors[key].abs().max() / 448, key.removesuffix(".weight")
        tensors |= {key: (tensors[key] / scale).to(FP8), f"{layer}.weight_scale": scale}
        tensors[f"{layer}.comfy_quant"] = torch.tensor(list(b'{"format": "float8_e4m3fn"}'), dtype=torch.uint8)
    check(tensors, rtol=2**-4, atol=2**-10)
    assert "WARNING" not in capsys.readouterr().out


@pytest.mark.slow
@pytest.mark.parametrize("family", ["klein", "anima"])
def test_a_transformers_file_trains_as_its_folder(from_file, uninterrupted, family):
    settings = {"steps": 2, "adapter": "dora", "base_weights": "fp8", "resolution": 16}
    trainers = finished(from_file(family, **settings)), uninterrupted(family, **settings)
    torch.testing.assert_close(*(load_file(trainer.export("kohya")) for trainer in trainers), rtol=0, atol=1e-3)


@pytest.mark.parametrize(
    ("family", "marks", "metadata", "settings", "expected"),
    [
        ("sdxl", [], None, {}, ("epsilon", False)),
        ("sdxl", ["v_pred"], None, {}, ("v_prediction", False)),
        ("sdxl", ["v_pred", "ztsnr"], None, {}, ("v_prediction", True)),
        ("sd1", ["v_pred", "ztsnr"], None, {}, ("v_prediction", True)),
        ("sdxl", [], {"modelspec.prediction_type": "v"}, {}, ("v_prediction", False)),
        ("sdxl", [], None, {"prediction_type": "v_prediction", "zero_terminal_snr": True}, ("v_prediction", True)),
        ("sd2", [], None, {}, ("epsilon", False)),
    ],
)
def test_what_a_file_predicts(from_file, original, family, marks, metadata, settings, expected):
    config = from_file(family, original(family) | {mark: torch.empty(0) for mark in marks}, metadata, **settings)
    scheduler = nbkit.load_pipeline(config).scheduler
    assert (scheduler.config.prediction_type, scheduler.config.get("rescale_betas_zero_snr", False)) == expected
    assert (scheduler.alphas_cumprod[-1] < 1e-6) == expected[1]


@pytest.mark.slow
def test_a_file_trains_and_samples_as_it_predicts(from_file, original, configure, model_copy, tmp_path):
    config = from_file("sdxl", original("sdxl") | {"v_pred": torch.empty(0), "ztsnr": torch.empty(0)})
    trainer, pipeline = nbkit.Trainer(config), nbkit.load_pipeline(config)
    (sample,) = trainer.validate()
    assert difference(regenerate(pipeline, sample), sample.image).max() <= 1
    pipeline.scheduler.save_pretrained((folder := model_copy("sdxl")) / "scheduler")
    of_the_folder = nbkit.Trainer(configure(model=folder, output=tmp_path / "other")).step().loss
    # There the two differ in the last bit.
    assert trainer.step().loss == pytest.approx(of_the_folder, rel=1e-6 if HAS_KAGGLES_VERSIONS else 0, abs=0)


def test_sd2s_and_a1111s_signs_of_velocity(from_file, original, tmp_path):
    telltale = {"model.diffusion_model.output_blocks.11.1.transformer_blocks.0.norm1.bias": torch.tensor([-0.2, 0.2])}
    assert (
        nbkit.load_pipeline(from_file("sd2", original("sd2") | telltale)).scheduler.config.prediction_type
        == "v_prediction"
    )
    (tmp_path / "model.yaml").write_text('model:\n  params:\n    parameterization: "v"\n')
    assert nbkit.load_pipeline(from_file("sd1")).scheduler.config.prediction_type == "v_prediction"


class Trap:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


@pytest.mark.parametrize(
    ("name", "spoil", "message"),
    [
        (
            "a.safetensors",
            lambda path, whole: path.write_bytes(whole[:-9]),
            r"cut short: it has [\d,]+ of [\d,]+ bytes",
        ),
        ("a.safetensors", lambda path, whole: path.write_bytes(whole[:99]), "cut short"),
        ("a.safetensors", lambda path, _: path.touch(), "is empty"),
        ("a.safetensors", lambda path, _: path.write_text("\n<!DOCTYPE html><title>Log in"), "HTML web page"),
        ("a.safetensors", lambda path, _: path.write_text('{"error":"Unauthorized"}'), "server's message"),
        ("a.safetensors", lambda path, _: path.write_text("version https://git-lfs.github.com/spec/v1"), "LFS pointer"),
        (
            "a.safetensors",
            lambda path, _: save_file({"lora_unet_a.lora_down.weight": torch.ones(1)}, path),
            "is a LoRA",
        ),
        ("a.safetensors", lambda path, _: save_file({"unet.a.lora_A.weight": torch.ones(1)}, path), "is a LoRA"),
        ("a.safetensors", lambda path, _: save_file({"decoder.conv_in.weight": torch.ones(1)}, path), "is a VAE"),
        ("a.safetensors", lambda path, _: save_file({"joint_blocks.0.a": torch.ones(1)}, path), "not a checkpoint of"),
        ("a.safetensors", lambda path, _: path.write_bytes(pickle.dumps(Trap(path.with_name("ran")))), "is a pickle"),
        ("a.ckpt", lambda path, _: torch.save(Trap(path.with_name("ran")), path), "is a pickle"),
        ("a.gguf", lambda path, _: path.write_bytes(b"GGUF" + bytes(20)), "GGUF"),
    ],
)
def test_each_wrong_file_has_its_own_message(from_file, tmp_path, name, spoil, message):
    config = from_file("sd1")
    spoil(tmp_path / name, (tmp_path / "model.safetensors").read_bytes())
    with pytest.raises(nbkit.Error, match=rf"(?s){name} .*{message}"):
        nbkit.Trainer(config.replace(model=tmp_path / name))
    assert not (tmp_path / "ran").exists()
    assert not (tmp_path / "run").exists()


def test_a_pickle_in_a_model_folder_is_not_run(configure, model_copy, tmp_path):
    ((folder := model_copy("sd1")) / "unet/diffusion_pytorch_model.safetensors").unlink()
    torch.save(Trap(tmp_path / "ran"), folder / "unet/diffusion_pytorch_model.bin")
    for base_weights in ("full", "fp8"):
        with pytest.raises(nbkit.Error, match="Cannot load the unet"):
            nbkit.Trainer(configure(model=folder, base_weights=base_weights))
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda tensor: None, "lacks model.diffusion_model.input_blocks.0.0.weight"),
        (lambda tensor: tensor.to(torch.uint8), "quantized to integers"),
        (lambda tensor: tensor.repeat(1, 2, 1, 1), r"is \[8, 8, 3, 3\], where a standard model has \[8, 4, 3, 3\]"),
    ],
)
def test_a_checkpoint_that_is_not_standard(from_file, original, change, message):
    tensors, key = original("sd1"), "model.diffusion_model.input_blocks.0.0.weight"
    if (changed := change(tensors.pop(key))) is not None:
        tensors[key] = changed
    with pytest.raises(nbkit.Error, match=message):
        open_model(from_file("sd1", tensors))


@pytest.mark.slow
@pytest.mark.each_version
def test_a_file_on_the_hub_by_url_with_a_token_that_goes_nowhere(hub, from_file, model, tmp_path, monkeypatch, capfd):
    local = from_file("sdxl", steps=1, resolution=16, sample_steps=1)
    (folder := tmp_path / "repository/v 2").mkdir(parents=True)
    (folder / "model.safetensors").write_bytes((tmp_path / "model.safetensors").read_bytes())
    save_file({"a.lora_up.weight": torch.ones(1), "a.lora_down.weight": torch.ones(1)}, folder / "lora.safetensors")
    hub.folders |= {"org/files": folder.parent, SDXL.original: model("sdxl", seed=1)}
    hub.gated.add("org/files")
    url = f"https://user:{TOKEN}@huggingface.co/org/files/resolve/main/v%202/model.safetensors?download=true&token={TOKEN}"
    config = local.replace(model=url, components_from=None, sample_every=6)
    with pytest.raises(nbkit.Error, match="gated"):
        nbkit.Trainer(config)
    monkeypatch.setenv("HF_TOKEN", TOKEN)
    with pytest.raises(nbkit.Error, match="is a LoRA"):
        nbkit.Trainer(config.replace(model="org/files/v 2/lora.safetensors"))
    assert not hub.downloaded

    trainer = finished(config)
    trainer.export(), trainer.export("kohya")
    assert [name for name in hub.downloaded if name.endswith("safetensors")] == ["v 2/model.safetensors"]
    assert same_bits(trainer.weights(), finished(local.replace(output=tmp_path / "local")).weights())
    assert not files_that_hold(TOKEN, tmp_path / "run")
    assert TOKEN not in f"{capfd.readouterr()} {config!r}"


@pytest.mark.parametrize("kind", ["folder", "pipeline", "hub", "file", "file in diffusers' names", "checkpoint"])
def test_a_separate_vae(hub, configure, model, tmp_path, kind):
    other = model("sd1", seed=1)
    vae = diffusers.AutoencoderKL.from_pretrained(other / "vae")
    tensors = in_original_layout(vae, SD1.parts["vae"], vae.config)
    save_file(tensors, tmp_path / "checkpoint.safetensors")
    save_file({key.partition(".")[2]: tensor for key, tensor in tensors.items()}, tmp_path / "file.safetensors")
    hub.folders["org/vae"] = other / "vae"
    places = {"folder": other / "vae", "pipeline": other, "hub": "org/vae"}
    places["file in diffusers' names"] = other / "vae/diffusion_pytorch_model.safetensors"
    config = configure(vae=places.get(kind, tmp_path / f"{kind}.safetensors"))
    assert same_bits(nbkit.load_pipeline(config).vae.state_dict(), vae.state_dict())


def test_a_vae_in_diffusers_first_names(configure, model, tmp_path):
    tensors = load_file(model("sd1", seed=1) / "vae/diffusion_pytorch_model.safetensors")
    names = {"to_q": "query", "to_k": "key", "to_v": "value", r"to_out\.0": "proj_attn"}
    save_file({rewritten(key, names): tensor for key, tensor in tensors.items()}, file := tmp_path / "a.safetensors")
    assert same_bits(nbkit.load_pipeline(configure(vae=file)).vae.state_dict(), tensors)


def test_flux_2s_vae_in_its_makers_names(configure, model, tmp_path, capsys):
    vae = diffusers.AutoencoderKLFlux2.from_pretrained(model("klein", seed=1) / "vae")
    tensors = in_original_layout(vae, FilePart(("",), vae_key), vae.config) | dict(vae.named_buffers())
    names = {"^quant": "encoder.quant", "^post": "decoder.post"}
    save_file({rewritten(key, names): tensor for key, tensor in tensors.items()}, file := tmp_path / "a.safetensors")
    assert same_bits(nbkit.load_pipeline(configure("klein", vae=file)).vae.state_dict(), vae.state_dict())
    assert "WARNING" not in capsys.readouterr().out


def test_diffusers_reads_wans_vae_as_nbkit_does(configure, model, tmp_path):
    """Its converter needs the published number of blocks."""
    vae = diffusers.AutoencoderKLQwenImage(base_dim=4)
    tensors = in_original_layout(vae, FilePart(("",), vae_key), vae.config)
    assert same_bits(single_file_utils.convert_wan_vae_to_diffusers(tensors), vae.state_dict())
    vae = diffusers.AutoencoderKLQwenImage.from_pretrained(model("krea", seed=1) / "vae")
    save_file(in_original_layout(vae, FilePart(("",), vae_key), vae.config), file := tmp_path / "a.safetensors")
    assert same_bits(nbkit.load_pipeline(configure("krea", vae=file)).vae.state_dict(), vae.state_dict())
    with pytest.raises(nbkit.Error, match="Give a VAE of the model's family"):
        open_model(configure(vae=file))


@pytest.mark.parametrize(
    ("family", "blocks", "component", "attribute"),
    [
        ("anima", "net.blocks", "transformer", "transformer_blocks"),
        ("anima", "llm_adapter.blocks", "text_conditioner", "blocks"),
        ("flux-dev", "single_blocks", "transformer", "single_transformer_blocks"),
        ("klein", "double_blocks", "transformer", "transformer_blocks"),
        ("z-image", "model.layers", "transformer", "layers"),
        ("krea", "model.blocks", "transformer", "transformer_blocks"),
    ],
)
def test_a_file_says_how_many_blocks_there_are(from_file, original, capsys, family, blocks, component, attribute):
    tensors = original(family)
    tensors |= {
        key.replace(f"{blocks}.0.", f"{blocks}.1."): 2 * tensors[key] for key in tensors if f"{blocks}.0." in key
    }
    config = from_file(family, {f"module._orig_mod.{key}": tensor for key, tensor in tensors.items()})
    first, second = getattr(getattr(nbkit.load_pipeline(config), component), attribute)
    assert same_bits(second.state_dict(), {name: 2 * tensor for name, tensor in first.state_dict().items()})
    assert "WARNING" not in capsys.readouterr().out


def test_a_run_that_started_without_a_files_further_blocks_carries_on_with_them(
    from_file, original, monkeypatch, capsys
):
    tensors = original("anima")
    first = [key for key in tensors if key.startswith("net.blocks.0.")]
    tensors |= {key.replace("blocks.0.", "blocks.1."): 2 * tensors[key] for key in first}
    config = from_file("anima", tensors, steps=2, sample_every=0)
    with monkeypatch.context() as earlier_release:
        earlier_release.setattr(SingleFile, "depths", lambda *_: {})
        earlier_release.setattr(SingleFile, "unused", lambda *_: [])
        (before := nbkit.Trainer(config)).run(steps=1)
    weights = (after := nbkit.Trainer(config)).weights()
    assert len(weights) == 2 * len(before.weights()) and "left out part of the model" in capsys.readouterr().out
    assert same_bits({name: weights[name] for name in before.weights()}, before.weights())
    after.run()
    assert after.global_step == 2


def test_weights_that_the_model_has_no_place_for_are_named(from_file, original, model, capsys):
    needless = ["alphas_cumprod", "model_ema.decay", "cond_stage_model.transformer.text_model.embeddings.position_ids"]
    tensors = original("sd1") | {key: torch.ones(2, 2) for key in [*needless, "control_model.hint.weight"]}
    nbkit.load_pipeline(from_file("sd1", tensors, vae=model("sd1")))
    assert "weights of model.safetensors are not used: control_model.hint.weight.\n" in capsys.readouterr().out
    tensors["model.diffusion_model.middle_block.1.transformer_blocks.1.attn1.to_q.weight"] = torch.ones(2, 2)
    with pytest.raises(nbkit.Error, match="has more blocks or layers"):
        open_model(from_file("sd1", tensors))


@pytest.mark.slow
def test_a_separate_vae_does_not_use_the_cached_latents_of_another(configure, model, tmp_path):
    vae = diffusers.AutoencoderKL.from_pretrained(model("sd1", seed=1) / "vae")
    save_file(in_original_layout(vae, SD1.parts["vae"], vae.config), file := tmp_path / "a.safetensors")
    own, from_folder, from_file = (
        nbkit.Trainer(configure(vae=place)).step().loss for place in (None, model("sd1", seed=1), file)
    )
    assert own != from_folder == from_file


def test_a_vae_of_another_family_is_refused(configure, model):
    with pytest.raises(nbkit.Error, match="not a VAE for"):
        nbkit.Trainer(configure("sdxl", vae=model("sd1")))
    with pytest.raises(nbkit.Error, match="holds no VAE"):
        nbkit.Trainer(configure(vae=model("sd1") / "unet/diffusion_pytorch_model.safetensors"))


def test_revision_and_variant(hub, configure, model, model_copy):
    weights, folder = "unet/diffusion_pytorch_model{}.safetensors", model_copy("sd1")
    save_file(other := load_file(model("sd1", seed=1) / weights.format("")), folder / weights.format(".non_ema"))
    hub.folders |= {"org/model": folder, "org/model@v2": model("sd1", seed=1)}

    def is_other(name="org/model", **settings):
        return same_bits(nbkit.load_pipeline(configure(model=name, **settings)).unet.state_dict(), other)

    assert not is_other()
    assert is_other(revision="v2")
    assert is_other("https://huggingface.co/org/model/tree/v2")
    assert is_other(variant="non_ema")
    with pytest.raises(nbkit.Error, match="no such branch"):
        is_other(revision="v3")
    with pytest.raises(nbkit.Error, match="no variant 'fp16', only non_ema"):
        is_other(variant="fp16")


@pytest.mark.slow
@pytest.mark.parametrize("family", ["sd2", "sdxl", "flux-dev"])
def test_a_fine_tune_exports_a_single_file_that_generates_its_gallery(configure, model, family):
    trainer = finished(
        configure(family, adapter="none", train_text_encoder=True, steps=1, resolution=16, sample_steps=2)
    )
    (sample,) = trainer.validate()
    pipeline = nbkit.load_pipeline(configure(model=trainer.export("kohya"), components_from=model(family)))
    assert difference(regenerate(pipeline, sample), sample.image).max() <= 1
    halved = [
        trainer.export("kohya", precision="fp16"),
        *trainer.export(precision="fp16").glob("*/diffusion*.safetensors"),
    ]
    assert {tensor.dtype for path in halved for tensor in load_file(path).values() if tensor.numel()} == {torch.float16}
