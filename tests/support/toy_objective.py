"""An objective from outside the package: the adapter learns the images, and at strength -1 a second prompt."""

import torch

from nbkit.objectives import Objective

OPPOSITE = "an empty room"


class TwoWay(Objective):
    name = "two-way"
    predictions_with_gradients = 2

    def prompts(self, prompter):
        return {"opposite": prompter.caption(OPPOSITE)}

    def losses(self, model, batch, hparams):
        noised = model.schedule.add_noise(batch.latents, batch.noise, batch.quantiles)

        def predict(strength, prompt):
            with model.at_strength(strength):
                return model.predict(noised.latents, noised.timesteps, batch.prompts[prompt], batch.extras)

        forwards, backwards = predict(1, "caption"), predict(-1, "caption")
        with torch.no_grad():
            opposite = predict(0, "opposite")
        return batch.mean((forwards - noised.target).square() + (backwards - opposite).square())
