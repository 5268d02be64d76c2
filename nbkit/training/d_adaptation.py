"""Adam with D-Adaptation (Defazio and Mishchenko, 2023), from which Prodigy came.

Its step size `d` rises while the gradients agree with their recent average `s`. It never leaves the device.
"""

from typing import Any

import torch

from nbkit.training.prodigy import Prodigy
from nbkit.workarounds import foreach


class DAdaptation(Prodigy):
    def _update(self, rate: float, d: torch.Tensor, numerator: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        config = self._config
        beta1, beta2, beta3 = config.adam_beta1, config.adam_beta2, config.adam_beta2**0.5
        size, agreement, sums = (d * rate).float(), [], []
        for decay, weights, state in self._batches():
            mean, square, recent = state["exp_avg"], state["exp_avg_sq"], state["s"]
            grads = [each.grad for each in weights]
            if decay and not config.prodigy_decouple:
                grads = foreach.add(grads, weights, alpha=decay)
            elif decay:
                foreach.sub_(weights, foreach.mul(weights, decay * size))
            steps = foreach.mul(grads, size)
            products = foreach.mul(steps, self._normalised(recent, square))
            agreement.append(torch.cat([each.flatten() for each in products]).sum())
            foreach.lerp_(mean, steps, 1 - beta1)
            foreach.lerp_(recent, steps, 1 - beta3)
            foreach.lerp_(square, foreach.mul(grads, grads), 1 - beta2)
            foreach.sub_(weights, self._normalised(mean, square))
            sums += foreach.norm(recent, 1)
        numerator = beta3 * numerator + torch.stack(agreement).sum().double()
        # Before any gradient this is 0 / 0, which `fmax` ignores.
        estimate = numerator / torch.stack(sums).sum()
        if config.d_adaptation_growth:
            estimate = estimate.minimum(d * config.d_adaptation_growth)
        return torch.fmax(d, estimate), numerator

    def _normalised(self, tensors: list[torch.Tensor], squares: list[torch.Tensor]) -> Any:
        return foreach.div(tensors, foreach.add(foreach.sqrt(squares), self._config.adam_epsilon))

    def _first_state(self, weight: torch.Tensor) -> dict[str, torch.Tensor]:
        return {"s": torch.zeros_like(weight)}
