"""Measure scaled fp16 and bf16 against fp32: an adapter's gradients, and a real T5's output."""

import argparse
import shutil
import tempfile
from pathlib import Path

import torch
import transformers

import nbkit
from nbkit import events
from nbkit.families.opening import open_model
from nbkit.loading.weights import load_weights
from nbkit.numerics.precision import make_plan
from tests.support.autocast import cuda_autocast_rules
from tests.support.checks import distance, gradients
from tests.support.matmuls import MatrixWork

PROMPT = "a photo of sks toy on a beach"
RUNS = [{}, {"base_weights": "fp8", "gradient_checkpointing": True}, {"adapter": "dora", "base_weights": "nf4"}]


def compare_gradients(config: nbkit.Config) -> str:
    """After two steps in fp32, when both of a LoRA's matrices have gradients."""
    found, shares = {}, {}
    nbkit.Trainer(config).run(steps=2)
    for precision in ("fp32", "fp16", "bf16"):
        output = shutil.copytree(config.output, f"{config.output}-{precision}")
        trainer = nbkit.Trainer(config.replace(output=output, precision=precision))
        with MatrixWork() as work:
            found[precision] = gradients(trainer)
        shares[precision] = work.share_in_fp16
    half, bf16 = (distance(found[precision], found["fp32"]) for precision in ("fp16", "bf16"))
    return f"off by {half:.2%} in fp16 and {bf16:.2%} in bf16; {shares['fp16']:.1%} of the matmul work is in fp16"


@torch.no_grad()
def compare_encoder(name: str, model: str, folder: Path) -> str:
    """The real encoder takes the place of the model's T5, and reads a prompt that is padded as FLUX pads it."""
    real, component = transformers.T5EncoderModel.from_pretrained(name, dtype=torch.float32), "text_encoder_2"
    shutil.copytree(model, folder, ignore=shutil.ignore_patterns(component))
    real.save_pretrained(folder / component)
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    ids = tokenizer(PROMPT, padding="max_length", max_length=512, return_tensors="pt").input_ids
    family, exact = open_model(nbkit.Config(model=folder, data="none", output="none")), real(ids).last_hidden_state
    plans = {"scaled fp16": family.plan("fp16"), "plain fp16": make_plan("fp16", "transformer", [component])}
    plans["bf16"] = family.plan("bf16")
    outputs = {kind: load_weights(family.source, component, plan)(ids)[0].float() for kind, plan in plans.items()}
    return ", ".join(f"{kind} is off by {distance([output], [exact]):.2%}" for kind, output in outputs.items())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a tiny model whose activations pass fp16's limit")
    parser.add_argument("photos")
    parser.add_argument("--encoder", action="append", default=[], help="for FLUX.1, such as google/flan-t5-base")
    parser.add_argument("--resolution", type=int, default=128)
    arguments = parser.parse_args()
    usual = {"model": arguments.model, "data": arguments.photos, "prompt": PROMPT, "resolution": arguments.resolution}
    usual |= {"max_grad_norm": 0, "sample_every": 0, "sample_steps": 1, "compile": True}
    with tempfile.TemporaryDirectory() as folder, cuda_autocast_rules(), events.redirected(lambda _: None):
        for number, settings in enumerate(RUNS):
            config = nbkit.Config(output=Path(folder, str(number)), **usual, **settings)
            print(f"Gradients of {settings or 'a LoRA'}: {compare_gradients(config)}", flush=True)
        for number, name in enumerate(arguments.encoder):
            print(f"{name}: {compare_encoder(name, arguments.model, Path(folder, f'encoder-{number}'))}", flush=True)


if __name__ == "__main__":
    main()
