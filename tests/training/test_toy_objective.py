"""An objective is one file and one registering line."""

import pytest
import torch

import nbkit
from nbkit.memory.forecast import forecast_for
from nbkit.objectives import OBJECTIVES
from tests.support.checks import (
    DENOISERS,
    calls_to,
    distance,
    gradients,
    same_bits,
    stock_pipeline,
    straight_and_resumed,
)
from tests.support.toy_objective import OPPOSITE, TwoWay


@pytest.fixture
def registered():
    OBJECTIVES.insert(0, TwoWay)
    yield
    if TwoWay in OBJECTIVES:
        OBJECTIVES.remove(TwoWay)


def test_it_trains_on_its_own_prompt_and_resumes_exactly(registered, configure):
    config = configure(steps=3)
    with calls_to(*DENOISERS) as calls:
        straight, resumed = straight_and_resumed(config, stop_at=1)
    expected = stock_pipeline(config.model).encode_prompt(OPPOSITE, "cpu", 1, False)[0]
    torch.testing.assert_close(calls[-1].encoder_hidden_states, expected)
    assert same_bits(straight.weights(), resumed.weights())
    assert all(tensor.any() for tensor in resumed.weights().values())

    OBJECTIVES.remove(TwoWay)
    with pytest.raises(nbkit.Error, match="has the objective two-way, and cannot carry on with denoising"):
        nbkit.Trainer(config.replace(steps=4))


@pytest.mark.parametrize(
    ("family", "settings", "tolerance"),
    [
        ("sd1", {"adapter": "dora", "adapter_dropout": 0.2}, 0),
        pytest.param("klein", {"precision": "bf16"}, 0, marks=pytest.mark.slow),
        # In scaled fp16, a checkpointed block keeps its inputs rounded.
        pytest.param("klein", {"precision": "fp16"}, 0.01, marks=pytest.mark.slow),
    ],
)
def test_gradients_at_two_strengths_do_not_depend_on_activation_checkpointing(
    registered, configure, tmp_path, family, settings, tolerance
):
    def second_gradients(is_checkpointed):
        output = tmp_path / str(is_checkpointed)
        trainer = nbkit.Trainer(configure(family, output=output, gradient_checkpointing=is_checkpointed, **settings))
        # A new adapter changes nothing at any strength.
        trainer.step()
        return gradients(trainer)

    assert distance(second_gradients(True), second_gradients(False)) <= tolerance


def test_the_forecast_counts_the_activations_of_both_predictions(registered, configure):
    config = configure(resolution=256, gradient_checkpointing=False)
    two_way = forecast_for(config, "T4").train
    OBJECTIVES.remove(TwoWay)
    usual, twice_the_batch = (forecast_for(config.replace(batch_size=size), "T4").train for size in (1, 2))
    assert two_way > 1.5 * usual and two_way == pytest.approx(twice_the_batch, rel=0.05)
