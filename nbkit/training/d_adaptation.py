"""Adam with D-Adaptation (Defazio and Mishchenko, 2023), from which Prodigy came.

Its step size `d` rises while the gradients agree with their recent average `s`. It never leaves the device.
"""

from collections.abc import Iterator
from typing import Any

import torch

from nbkit.config import Config
from nbkit.training.prodigy import FIRST_D
from nbkit.workarounds import foreach

_AVERAGES = ("exp_avg", "exp_avg_sq", "s")


class DAdaptation(torch.optim.Optimizer):
    def __init__(self, groups: list[dict[str, Any]], config: Config) -> None:
        super().__init__(groups, {"d": FIRST_D, "d_numerator": 0.0, "k": 0})
        self._config = config

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        config, shared = self._config, self.param_groups[0]
        if not (rate := shared["lr"]):
            return
        beta1, beta2, beta3, count = config.adam_beta1, config.adam_beta2, config.adam_beta2**0.5, shared["k"] + 1
        if config.prodigy_bias_correction:
            rate *= (1 - beta2**count) ** 0.5 / (1 - beta1**count)
        d = torch.as_tensor(shared["d"], dtype=torch.float64, device=shared["params"][0].device)
        size, agreement, sums = (d * rate).float(), [], []
        for decay, weights, (mean, square, recent) in self._batches():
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
        numerator = beta3 * shared["d_numerator"] + torch.stack(agreement).sum().double()
        # Before any gradient this is 0 / 0, which `fmax` ignores.
        estimate = numerator / torch.stack(sums).sum()
        if config.d_adaptation_growth:
            estimate = estimate.minimum(d * config.d_adaptation_growth)
        shared |= {"d": torch.fmax(d, estimate), "d_numerator": numerator, "k": count}

    def _normalised(self, tensors: list[torch.Tensor], squares: list[torch.Tensor]) -> Any:
        return foreach.div(tensors, foreach.add(foreach.sqrt(squares), self._config.adam_epsilon))

    def _batches(self) -> Iterator[tuple[float, list[Any], list[list[torch.Tensor]]]]:
        """A weight decay, tensors that are updated together, and their state. A whole model has no room for copies."""
        for group in self.param_groups:
            weights = [each for each in group["params"] if each.grad is not None]
            for each in weights:
                if not self.state[each]:
                    self.state[each] = {name: torch.zeros_like(each) for name in _AVERAGES}
            for batch in filter(None, [[each] for each in weights] if self._config.is_full_fine_tune else [weights]):
                yield group["weight_decay"], batch, [[self.state[each][name] for each in batch] for name in _AVERAGES]
