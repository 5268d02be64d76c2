"""The crashes that bring people to nbkit. Each is shown the naive way, and then the same job runs through nbkit."""

import math

import peft
import pytest
import torch
from accelerate.utils import convert_outputs_to_fp32
from transformers import CLIPTextModel

import nbkit
from tests.support.autocast import cuda_autocast_rules
from tests.support.checks import calls_to, finished, has_learned, stock_pipeline
from tests.support.xformers import lend_a_kernel

SMALL = {"height": 32, "width": 32, "num_inference_steps": 1}


def unet_loss(unet, dtype):
    return unet(torch.ones(1, 4, 8, 8, dtype=dtype), 1, torch.ones(1, 77, 16, dtype=dtype)).sample.float().mean()


@pytest.mark.slow
def test_mixed_query_key_and_value(configure, model, monkeypatch):
    dtypes = lend_a_kernel(monkeypatch)
    pipeline = stock_pipeline(model("flux-dev")).to(dtype=torch.float16)
    for layer in (pipeline.transformer.transformer_blocks[0], pipeline.transformer.single_transformer_blocks[0]):
        layer.attn.set_attention_backend("xformers")
    with cuda_autocast_rules():
        with torch.autocast("cpu", torch.float16), pytest.raises(ValueError, match="Query/Key/Value should either all"):
            pipeline("toy", **SMALL)

        for family, recipe in [("flux-dev", {"precision": "bf16"}), ("sdxl", {"lcm": True, "adapter": "dora"})]:
            trainer = nbkit.Trainer(configure(family, attention="xformers", **{"precision": "fp16"} | recipe))
            for job in (trainer.step, trainer.validate):
                dtypes.clear()
                assert job()
                assert set(dtypes) == {trainer.plan.compute}

        # Scaled fp16 uses PyTorch's own attention.
        trainer = nbkit.Trainer(configure("flux-dev", precision="fp16", attention="xformers"))
        dtypes.clear()
        assert trainer.step().loss > 0 and trainer.validate() and not dtypes


def test_unscaling_fp16_gradients_after_a_resume(configure):
    (first := nbkit.Trainer(config := configure(precision="fp16", train_text_encoder=True))).run(steps=2)

    pipeline = stock_pipeline(config.model).to(dtype=torch.float16)
    pipeline.load_lora_weights(first.export())
    optimizer = torch.optim.AdamW(tensor for name, tensor in pipeline.unet.named_parameters() if "lora" in name)
    scaler = torch.amp.GradScaler("cpu")
    scaler.scale(unet_loss(pipeline.unet, torch.float16)).backward()
    with pytest.raises(ValueError, match="Attempting to unscale FP16 gradients"):
        scaler.unscale_(optimizer)

    record = nbkit.Trainer(config).step()
    assert record.step == 3 and math.isfinite(record.loss)


def test_float8_promotion_under_dora(configure, model):
    unet = stock_pipeline(model("sd1")).unet.requires_grad_(False)
    unet.add_adapter(peft.LoraConfig(r=2, target_modules=["to_out.0"], use_dora=True))
    unet.enable_layerwise_casting(storage_dtype=torch.float8_e4m3fn, compute_dtype=torch.float32)
    with pytest.raises(RuntimeError, match="Promotion for Float8"):
        unet_loss(unet, torch.float32)

    trainer = finished(configure(adapter="dora", base_weights="fp8", steps=2))
    assert has_learned(trainer) and trainer.validate()


def test_fp32_latents_into_a_bf16_vae(configure, model):
    pipeline = stock_pipeline(model("flux-dev")).to(dtype=torch.bfloat16)
    # What accelerator.prepare leaves on a model.
    pipeline.transformer.forward = convert_outputs_to_fp32(pipeline.transformer.forward)
    with pytest.raises(RuntimeError, match=r"Input type \(float\) and bias type \(c10::BFloat16\)"):
        pipeline("toy", **SMALL)

    with cuda_autocast_rules():
        (sample,) = finished(configure("flux-dev", precision="bf16", train_text_encoder=True, steps=2)).validate()
    assert len(sample.image.getcolors(32 * 32)) > 100


@pytest.mark.parametrize("learns", [False, True])
def test_clip_runs_in_bf16(configure, learns):
    """Elsewhere the cause was a CUDA kernel, which a CPU cannot show. The GPU matrix runs the same."""
    with cuda_autocast_rules(), calls_to(CLIPTextModel) as calls:
        assert math.isfinite(nbkit.Trainer(configure(precision="bf16", train_text_encoder=learns)).step().loss)
    assert {call.module.dtype for call in calls} == {torch.bfloat16}
