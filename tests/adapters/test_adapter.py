import pytest
import torch

import nbkit
from tests.support.checks import DENOISERS, calls_to, distance, gradients, linear_matmuls, stock_pipeline_with_export


def adapted_layers(config):
    return {name.split(".lora_")[0] for name in nbkit.Trainer(config).weights()}


def test_every_adapter_starts_as_the_base_model(configure):
    configs = (configure(adapter=name, adapt_convolutions=True) for name in ("lora", "dora", "lokr", "loha"))
    assert len({nbkit.Trainer(config).step().loss for config in configs}) == 1


def test_dora_has_the_gradients_of_pefts(configure):
    trainer = nbkit.Trainer(configure(adapter="dora", alpha=5, adapt_convolutions=True, max_grad_norm=0))
    trainer.run(steps=3)
    unet, upstream = stock_pipeline_with_export(trainer).unet, []
    with calls_to(*DENOISERS, then=lambda call: call.output.sample.register_hook(upstream.append) and None) as calls:
        found = gradients(trainer)
    unet(calls[0].sample, calls[0].timestep, calls[0].encoder_hidden_states).sample.backward(upstream[0])
    expected = {f"unet.{name.replace('.default_0', '')}": tensor.grad for name, tensor in unet.named_parameters()}
    assert any("magnitude" in name for name in found)
    for name, gradient in found.items():
        # The export has alpha / rank within its up matrices.
        assert distance([gradient], [expected[name] * (5 / 2 if "lora_B" in name else 1)]) < 1e-3, name


def test_locon_adds_the_convolutions(configure):
    added = adapted_layers(configure(adapt_convolutions=True)) - adapted_layers(configure())
    assert {name.split(".")[-1] for name in added} == {"conv1", "conv2", "conv_shortcut", "conv"}


def test_target_blocks_limit_the_layers_and_the_export_loads(configure):
    config = configure("sd2", target_blocks=["up_blocks.0.attentions.1", "mid_block"], target_layers=["attn2.to_k"])
    assert adapted_layers(config) == {
        "unet.mid_block.attentions.0.transformer_blocks.0.attn2.to_k",
        "unet.up_blocks.0.attentions.1.transformer_blocks.0.attn2.to_k",
    }
    unet = stock_pipeline_with_export(nbkit.Trainer(config)).unet
    assert sum("lora_" in name for name in unet.state_dict()) == 4


def test_dropout_drops_its_share_afresh_in_each_step_and_never_in_the_gallery(configure):
    trainer = nbkit.Trainer(configure("sd2", adapter_dropout=0.25, target_layers=["attn2.to_k"]))

    def adapter_inputs(job):
        with linear_matmuls() as calls:
            job()
        return torch.cat([call.input for call in calls if len(call.weight) == 2])

    first, second, sampled = (adapter_inputs(job) for job in (trainer.step, trainer.step, trainer.validate))
    assert (first == 0).float().mean().item() == pytest.approx(0.25, abs=0.02)
    assert first.square().mean().item() == pytest.approx(sampled.square().mean().item() / 0.75, rel=0.05)
    assert not torch.equal(first == 0, second == 0)
    assert not torch.equal(first[0] == 0, first[1] == 0)
    assert sampled.all()


@pytest.mark.parametrize("family", [pytest.param("sdxl", marks=pytest.mark.slow), "flux-dev"])
def test_a_samples_dropout_is_the_same_in_any_batch_and_under_checkpointing(configure, family):
    config = configure(family, adapter_dropout=0.5, train_text_encoder=True, crop="center")
    together = gradients(nbkit.Trainer(config.replace(batch_size=3, gradient_checkpointing=True)))
    apart = gradients(nbkit.Trainer(config.replace(accumulation=3, gradient_checkpointing=False)))
    assert distance(together, apart) < 1e-4
