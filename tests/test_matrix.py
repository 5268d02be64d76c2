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
from tests.support.checks import DENOISERS, calls_to, distance, has_learned, prediction_of, same_bits, suffixes
from tests.support.recipes import AXES, FLOW, IMPOSSIBLE, RECIPES, pairwise

DTYPES = {"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}
every_pair = pytest.mark.parametrize("case", pairwise(), ids="-".join)


def train_and_resume(configure, tmp_path, case):
    family, recipe, *others = case
    settings = dict(zip(list(AXES)[2:], others, strict=True))
    config = configure(
        family, steps=3, resolution=16, learning_rate=None, sample_steps=2, **settings, **RECIPES[recipe]
    )

    straight = nbkit.Trainer(config.replace(output=tmp_path / "straight"))
    start = straight.weights()
    with calls_to(*DENOISERS) as calls:
        assert math.isfinite(straight.step().loss)
        # Before the step at which text encoders may stop learning.
        straight.save()
        shutil.copytree(tmp_path / "straight", config.output)
        assert all(math.isfinite(straight.step().loss) for _ in range(2))
    is_scaled = family in FLOW and config.precision == "fp16" and config.adapter != "none"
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


@every_pair
def test_on_a_cpu(configure, tmp_path, case):
    with nullcontext() if "fp32" in case else cuda_autocast_rules():
        _, straight, resumed = train_and_resume(configure, tmp_path, case)
    # The checkpoint holds the weights, their average, the optimizer's state, the loss scale and every loss.
    assert same_bits(read_verified(resumed.save())[0], read_verified(straight.save())[0])


@pytest.mark.gpu
@every_pair
def test_on_a_gpu(configure, tmp_path, case):
    start, *trainers = train_and_resume(configure, tmp_path, case)
    assert trainers[0].plan.device.type == "cuda"
    # Some CUDA kernels are not deterministic, so compare what was learned, and loosely.
    learned = [{name: tensor - start[name] for name, tensor in trainer.weights().items()} for trainer in trainers]
    assert distance(*learned) < 0.1


@pytest.mark.parametrize("pair", IMPOSSIBLE, ids=lambda pair: "-".join(sorted(pair)))
def test_what_cannot_work_is_refused_before_any_weights_download(configure, hub, model, tmp_path, pair):
    (recipe,) = pair & RECIPES.keys()
    (other,) = pair - {recipe}
    family, settings = (other, {}) if other in AXES["family"] else ("sd1", {"base_weights": other})
    hub.folders["org/model"] = model(family)
    with pytest.raises(
        nbkit.Error, match=r"full fine-tune cannot|is for SD and SDXL|has no (convolutions|text encoder)"
    ):
        nbkit.Trainer(configure(model="org/model", **settings, **RECIPES[recipe]))
    assert suffixes(hub.downloaded) == ({".json"} if other in AXES["family"] else set())
    assert not (tmp_path / "run").exists()
