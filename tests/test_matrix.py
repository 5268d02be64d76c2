"""Every pair of family, recipe, precision, base storage and optimizer, through train, validate, resume and export."""

import math
import shutil
from contextlib import nullcontext

import pytest
import torch
from safetensors.torch import load_file

import nbkit
from nbkit.storage.checksummed import read_verified
from tests.support.autocast import cuda_autocast_rules
from tests.support.checks import (
    DENOISERS,
    calls_to,
    difference,
    distance,
    has_learned,
    prediction_of,
    regenerate,
    same_bits,
    straight_and_resumed,
    suffixes,
)
from tests.support.recipes import AXES, FLOW, IMPOSSIBLE, RECIPES, WITH_QWEN, covering, pairs, pairwise
from tests.support.t4 import simulated_t4

DTYPES = {"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}


def numerics(case):
    return {"precision": case.precision, "base_weights": case.base_weights, "optimizer": case.optimizer}


def gpu_branches(case):
    """Each family, each recipe, each pair of the other choices, and each of those on a UNet and on a flow model."""
    on_each_kind = ((case.family in FLOW, choice) for choice in numerics(case).items())
    return {case.family, case.recipe, *pairs(numerics(case)), *on_each_kind}


CASES = pairwise()
# The simulator takes four times as long, so it gets enough of the cases to reach each branch for a GPU.
ON_A_T4 = covering(CASES, gpu_branches)
ON_A_CPU = [case for case in CASES if case not in ON_A_T4]
QUICK = covering(ON_A_CPU, lambda case: {case.family in FLOW, *numerics(case).items()})


def train_and_resume(configure, tmp_path, case):
    side = 32 if case.family == "qwen-image" else 16
    config = configure(case.family, steps=3, resolution=side, learning_rate=None, sample_steps=2, **case.settings)

    straight = nbkit.Trainer(config.replace(output=tmp_path / "straight"))
    start = straight.weights()
    with calls_to(*DENOISERS) as calls:
        assert math.isfinite(straight.step().loss)
        # Before the step at which text encoders may stop learning.
        straight.save()
        shutil.copytree(tmp_path / "straight", config.output)
        assert all(math.isfinite(straight.step().loss) for _ in range(2))
    is_scaled = case.family in FLOW and config.precision == "fp16" and config.adapter != "none"
    assert {prediction_of(call).dtype for call in calls} == {DTYPES["fp32" if is_scaled else config.precision]}

    resumed = nbkit.Trainer(config)
    assert resumed.step().step == 2
    assert len(resumed.validate()) == 1
    resumed.run()

    assert has_learned(resumed) and not same_bits(start, resumed.weights())
    path = resumed.export()
    exported = [tensor for file in path.parent.rglob("*.safetensors") for tensor in load_file(file).values()]
    # klein's VAE has a batch norm, which counts its batches in an integer.
    assert {tensor.dtype for tensor in exported} - {torch.int64} == {torch.float32}
    assert all(tensor.isfinite().all() for tensor in exported)
    return start, straight, resumed


def have_the_same_checkpoint(first, second):
    """It holds the weights, their average, the optimizer's state, the loss scale and every loss."""
    return same_bits(read_verified(first.save())[0], read_verified(second.save())[0])


@pytest.mark.parametrize(
    "case", [pytest.param(case, marks=[] if case in QUICK else pytest.mark.slow) for case in ON_A_CPU], ids="-".join
)
def test_on_a_cpu(configure, tmp_path, case):
    with nullcontext() if case.precision == "fp32" else cuda_autocast_rules():
        _, straight, resumed = train_and_resume(configure, tmp_path, case)
    assert have_the_same_checkpoint(resumed, straight)


@pytest.mark.slow
@pytest.mark.parametrize("case", ON_A_T4, ids="-".join)
def test_on_a_simulated_t4(configure, model, tmp_path, case):
    model(case.family)  # built outside the simulator, since other tests share it
    with simulated_t4():
        _, straight, resumed = train_and_resume(configure, tmp_path, case)
        assert resumed.plan.device.type == "cuda" and have_the_same_checkpoint(resumed, straight)


@pytest.mark.gpu
@pytest.mark.parametrize("case", CASES, ids="-".join)
def test_on_a_gpu(configure, tmp_path, case):
    start, *trainers = train_and_resume(configure, tmp_path, case)
    assert trainers[0].plan.device.type == "cuda"
    # Some CUDA kernels are not deterministic, so compare what was learned, and loosely.
    learned = [{name: tensor - start[name] for name, tensor in trainer.weights().items()} for trainer in trainers]
    assert distance(*learned) < 0.1


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "adapter", "optimizer", "base_weights"),
    [
        pytest.param(family, *choices, marks=pytest.mark.longest if (first + second) % 2 else [])
        for first, family in enumerate(["sdxl", "flux-dev", *WITH_QWEN])
        for second, choices in enumerate([("loha", "adamw_schedulefree", "fp8"), ("lokr", "adafactor", "nf4")])
    ],
)
def test_lycoris_and_the_other_optimizers_resume_and_export(configure, family, adapter, optimizer, base_weights):
    settings = {"adapter": adapter, "optimizer": optimizer, "base_weights": base_weights, "adapter_dropout": 0.1}
    config = configure(family, steps=3, learning_rate=0.1, sample_steps=2, precision="fp16", **settings)
    with cuda_autocast_rules() if family in WITH_QWEN else simulated_t4():
        straight, resumed = straight_and_resumed(config, stop_at=1)
        assert have_the_same_checkpoint(resumed, straight)
        base, sample = resumed.draw("a toy", strengths=[0, 1])
        generated = regenerate(nbkit.load_pipeline(config, resumed.export("kohya")), sample)
    assert difference(generated, sample.image).mean() < difference(base.image, sample.image).mean() / 4


@pytest.mark.parametrize("pair", IMPOSSIBLE, ids=lambda pair: "-".join(sorted(pair)))
def test_what_cannot_work_is_refused_before_any_weights_download(configure, hub, model, tmp_path, pair):
    (recipe,) = pair & RECIPES.keys()
    (other,) = pair - {recipe}
    family, settings = (other, {}) if other in AXES["family"] else ("sd1", {"base_weights": other})
    hub.folders["org/model"] = model(family)
    with pytest.raises(nbkit.Error, match=r"full fine-tune cannot|is for UNets|has no (convolutions|text encoder)"):
        nbkit.Trainer(configure(model="org/model", **settings, **RECIPES[recipe]))
    assert suffixes(hub.downloaded) == ({".json"} if other in AXES["family"] else set())
    assert not (tmp_path / "run").exists()
