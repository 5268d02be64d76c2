"""An objective is one file and one registering line."""

import pytest
import torch

import nbkit
from nbkit.config.schema import OBJECTIVE_NAMES
from nbkit.memory.forecast import forecast_for
from nbkit.objectives import OBJECTIVES, objective_of, register_objective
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


@pytest.fixture(autouse=True)
def registered():
    register_objective(TwoWay)
    yield
    OBJECTIVES.remove(TwoWay)
    OBJECTIVE_NAMES.clear()


def test_it_trains_on_its_own_prompt_and_resumes_exactly(configure):
    config = configure(objective="two-way", steps=3)
    with calls_to(*DENOISERS) as calls:
        straight, resumed = straight_and_resumed(config, stop_at=1)
    expected = stock_pipeline(config.model).encode_prompt(OPPOSITE, "cpu", 1, False)[0]
    torch.testing.assert_close(calls[-1].encoder_hidden_states, expected)
    assert same_bits(straight.weights(), resumed.weights())
    assert all(tensor.any() for tensor in resumed.weights().values())

    with pytest.raises(nbkit.Error, match="objective was 'two-way' and is None"):
        nbkit.Trainer(config.replace(objective=None))
    OBJECTIVE_NAMES.clear()
    with pytest.raises(nbkit.Error, match=r"objective cannot be 'two-way'.*registered"):
        nbkit.Review(config.output)


def test_only_a_run_that_names_it_takes_it(configure):
    assert [objective_of(configure(lcm=lcm)).name for lcm in (False, True)] == ["denoising", "lcm"]
    with pytest.raises(nbkit.Error, match="lcm and objective both"):
        configure(lcm=True, objective="two-way")


def test_a_loss_that_is_already_averaged_is_refused(configure, monkeypatch):
    losses = TwoWay.losses
    monkeypatch.setattr(TwoWay, "losses", lambda *arguments: losses(*arguments).mean())
    with pytest.raises(nbkit.Error, match="one loss for each sample"):
        nbkit.Trainer(configure(objective="two-way"))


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
    configure, tmp_path, family, settings, tolerance
):
    def second_gradients(is_checkpointed):
        config = configure(family, objective="two-way", gradient_checkpointing=is_checkpointed, **settings)
        trainer = nbkit.Trainer(config.replace(output=tmp_path / str(is_checkpointed)))
        # A new adapter changes nothing at any strength.
        trainer.step()
        return gradients(trainer)

    assert distance(second_gradients(True), second_gradients(False)) <= tolerance


def test_the_forecast_counts_the_activations_of_both_predictions(configure):
    config = configure(resolution=256, gradient_checkpointing=False)
    two_way = forecast_for(config.replace(objective="two-way"), "T4").train
    usual, twice_the_batch = (forecast_for(config.replace(batch_size=size), "T4").train for size in (1, 2))
    assert two_way > 1.5 * usual and two_way == pytest.approx(twice_the_batch, rel=0.05)
