"""What nbkit/workarounds.py relies on, in the installed versions of the libraries."""

import ast
import inspect
import logging
import re
import sys
import tempfile
from pathlib import Path

import diffusers
import gguf
import numpy as np
import peft
import pytest
import torch
import transformers
from diffusers.models.attention_processor import Attention, XFormersAttnProcessor
from diffusers.models.resnet import ResnetBlock2D
from diffusers.utils import import_utils

from nbkit import workarounds

aten = torch.ops.aten
CHECKS = {}


def check(*names):
    return lambda function: CHECKS.update(dict.fromkeys(names, function))


def transformer():
    sizes = {"attention_head_dim": 4, "num_attention_heads": 1, "joint_attention_dim": 4, "pooled_projection_dim": 4}
    return diffusers.FluxTransformer2DModel(num_layers=1, num_single_layers=1, axes_dims_rope=(0, 2, 2), **sizes)


def clip_config(**more):
    sizes = {"hidden_size": 4, "intermediate_size": 4, "num_hidden_layers": 1, "num_attention_heads": 1}
    return transformers.CLIPTextConfig(vocab_size=9, bos_token_id=0, eos_token_id=2, **sizes, **more)


@check("wrap_method")
def _(monkeypatch):
    wrapped, other = torch.nn.Identity(), torch.nn.Identity()
    workarounds.wrap_method(wrapped, "forward", lambda stock, input: stock(input) + 1)
    assert (wrapped(1), other(1)) == (2, 1) and inspect.signature(wrapped.forward) == inspect.signature(other.forward)


@check("tree_leaves", "tree_map", "tree_map_only")
def _(monkeypatch):
    assert workarounds.tree_leaves(({"a": 1}, [2])) == [1, 2]
    assert workarounds.tree_map(max, {"a": 1}, {"a": 2}) == {"a": 2}
    assert workarounds.tree_map_only(int, abs, [-1, "a"]) == [1, "a"]


@check("TorchDispatchMode", "allocates")
def _(monkeypatch):
    class Watch(workarounds.TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            seen.append(workarounds.allocates(func))
            return func(*args, **kwargs or {})

    seen = []
    with Watch():
        aten._unsafe_view(torch.ones(2).add_(1).view(1, 2), [2])
    assert seen == [True, False, False, False]


@check("foreach")
def _(monkeypatch):
    (doubled,) = workarounds.foreach.mul([torch.ones(1, requires_grad=True)], 2)
    workarounds.foreach.copy_([half := torch.empty(1, dtype=torch.float16)], [doubled.detach()])
    assert doubled.requires_grad and half.item() == 2


@check("unfused_attention")
def _(monkeypatch):
    inputs = torch.randn(3, 1, 1, 5, 4)
    expected = torch.nn.functional.scaled_dot_product_attention(*inputs)
    torch.testing.assert_close(workarounds.unfused_attention(*inputs), expected)


@check("compile_alone", "mark_dynamic")
def _(monkeypatch):
    def doubled(tensor):
        return 2 * tensor

    def counting(graph, *_, **__):
        graphs.append(graph)
        return graph

    graphs = []
    with torch.compiler.set_stance(force_backend=counting):
        for width in range(2, 12):
            workarounds.mark_dynamic(first := torch.ones(20, width), [0])
            compiled = workarounds.compile_alone(doubled)
            assert [compiled(each).mean() for each in (first, torch.ones(30, width))] == [2, 2]
    assert len(graphs) == 10


@check("without_waiting")
def _(monkeypatch):
    from bitsandbytes.optim import AdamW8bit

    weights = [torch.nn.Parameter(torch.ones(4)) for _ in range(2)]
    for each, kind in zip(weights, (AdamW8bit, workarounds.without_waiting(AdamW8bit)), strict=True):
        each.grad = torch.arange(4.0)
        kind([each]).step()
    assert weights[0].equal(weights[1]) and weights[1].min() < 1


@check("call_block")
def _(monkeypatch):
    (model := transformer()).enable_gradient_checkpointing(lambda block, number: block(number) + 1)
    assert workarounds.call_block(model, abs, -1) == 2
    with torch.no_grad():
        assert workarounds.call_block(model, abs, -1) == 1


@check("borrow_classes")
def _(monkeypatch):
    for owner in (diffusers, diffusers.models):
        for name in ("New", "Added"):
            monkeypatch.setattr(owner, name, None, raising=False)
    monkeypatch.setattr(diffusers.models, "__path__", [*diffusers.models.__path__])
    with tempfile.TemporaryDirectory() as folder:
        (models := Path(folder, "models")).mkdir()
        (models / "new.py").write_text("from .modeling_utils import ModelMixin\nclass New(ModelMixin): ...")
        (models / "activations.py").write_text("raise SystemExit")
        workarounds.borrow_classes(Path(folder), {"New": "models.new", "Added": "models.activations:GELU"})
    assert issubclass(diffusers.New, diffusers.ModelMixin) and diffusers.Added is diffusers.models.activations.GELU


@check("modules_kept_in_fp32")
def _(monkeypatch):
    config = transformers.T5Config(vocab_size=4, d_model=4, d_kv=4, d_ff=4, num_layers=1, num_heads=1)
    assert workarounds.modules_kept_in_fp32(transformers.T5EncoderModel(config)) == {"wo"}


@check("use_default_attention")
def _(monkeypatch):
    workarounds.use_default_attention(config := clip_config(attn_implementation="eager"))
    assert transformers.CLIPTextModel(config).config._attn_implementation == "sdpa"


@check("use_xformers")
def _(monkeypatch):
    layers = torch.nn.ModuleList([Attention(4, heads=1, dim_head=4), transformer().transformer_blocks[0].attn])
    assert layers[1].processor._attention_backend is None
    workarounds.use_xformers(layers)
    assert isinstance(layers[0].processor, XFormersAttnProcessor)
    assert layers[1].processor._attention_backend == "xformers"


@check("skip_division_by_one")
def _(monkeypatch):
    for layer, inputs in (
        (Attention(4, heads=1, dim_head=4), [torch.randn(1, 3, 4)]),
        (ResnetBlock2D(in_channels=4, groups=1, temb_channels=None), [torch.randn(1, 4, 3, 3), None]),
    ):
        before = layer(*inputs)
        workarounds.skip_division_by_one(layer)
        assert (after := layer(*inputs)).equal(before)
        assert "Div" in before.grad_fn.name() and "Div" not in after.grad_fn.name()


@check("pool_at_end_token")
def _(monkeypatch):
    encoder = transformers.CLIPTextModel(clip_config())
    workarounds.pool_at_end_token(encoder, transformers.GenerationConfig(eos_token_id=5))
    output = encoder(torch.tensor([[0, 8, 5, 1]]))
    assert output.pooler_output.equal(output.last_hidden_state[:, 2])


@check("mark_as_adapted")
def _(monkeypatch):
    (model := transformer()).add_adapter(peft.LoraConfig(target_modules=["to_q"]), "mine")
    empty = dict.fromkeys(["scheduler", "vae", "text_encoder", "tokenizer", "tokenizer_2", "transformer"])
    pipeline = diffusers.FluxPipeline(**empty, text_encoder_2=model)
    assert pipeline.get_list_adapters() == {}
    workarounds.mark_as_adapted(pipeline, ["text_encoder_2"])
    assert pipeline.get_list_adapters() == {"text_encoder_2": ["mine"]}


@check("gguf_dequantizer")
def _(monkeypatch):
    format, values = gguf.GGMLQuantizationType.Q8_0, np.linspace(-1, 1, 32, dtype=np.float32)[None]
    blocks = torch.from_numpy(gguf.quantize(values, format))
    found = workarounds.gguf_dequantizer(format)(blocks, *gguf.GGML_QUANT_SIZES[format], torch.float32)
    assert np.allclose(found, values, atol=0.01)


@check("fill_peft_layer", "ignore_outdated_torchao")
def _(monkeypatch):
    up, down, input = torch.randn(4, 2), torch.randn(2, 4), torch.eye(4)
    for config, parts, change in (
        (peft.LoraConfig(use_dora=True), {"lora_B.weight": up, "lora_A.weight": down}, up @ down),
        (peft.LoKrConfig(), {"lokr_w1": torch.ones(1, 1), "lokr_w2_a": up, "lokr_w2_b": down}, up @ down),
    ):
        config.target_modules, base = ["0"], torch.nn.Linear(4, 4)
        (layer,) = peft.inject_adapter_in_model(config, torch.nn.Sequential(base))
        workarounds.fill_peft_layer(layer, "default", parts, rank=2, alpha=6)
        layer.set_scale("default", 1)
        torch.testing.assert_close(layer(input), base(input) + 3 * change.T)


@check("_quiet_needless_warnings")
def _(monkeypatch):
    (handler := logging.Handler()).emit = (records := []).append
    monkeypatch.setattr(logging.getLogger("diffusers.configuration_utils"), "handlers", [handler])
    for entry in ("force_upcast", "unheard_of"):
        diffusers.DDIMScheduler.from_config({entry: True})
    assert ["unheard_of" in record.getMessage() for record in records] == [True]


@check("_import_bitsandbytes_without_hub_kernels")
def _(monkeypatch):
    """tests/loading/test_remote_code.py has the fetch itself."""
    assert "bitsandbytes" in sys.modules and sys.modules.get("kernels", True) is not None


@check("_hide_broken_packages_from_diffusers")
def _(monkeypatch):
    for name in ("xformers", "torchao"):
        for value in (True, False):
            monkeypatch.setattr(import_utils, f"_{name}_available", value)
            assert getattr(import_utils, f"is_{name}_available")() is value


@pytest.mark.parametrize("name", CHECKS)
def test_the_library_still_has_what_this_workaround_needs(name, monkeypatch):
    workarounds.ignore_outdated_torchao()
    CHECKS[name](monkeypatch)


def test_every_workaround_has_a_check():
    tree = ast.parse(inspect.getsource(workarounds))
    names = {node.name for node in tree.body if isinstance(node, ast.FunctionDef)}
    names |= {node.asname for node in ast.walk(tree) if isinstance(node, ast.alias) and node.asname}
    assert names | {"foreach"} == CHECKS.keys()


def test_no_other_file_reaches_into_the_model_libraries():
    private = re.compile(r"\b(torch|diffusers|transformers|peft|accelerate)(\.\w+)*(\.| import )_[a-z]|\.forward = ")
    files = Path(workarounds.__file__).parent.rglob("*.py")
    assert [file.name for file in files if private.search(file.read_text())] == ["workarounds.py"]
