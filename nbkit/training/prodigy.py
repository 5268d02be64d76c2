"""Prodigy: Adam that estimates its own step size `d` (Mishchenko and Defazio, 2024, algorithm 4).

Its makers' package reads two numbers back from the device for each tensor. Here `d` stays on the device, so an update
never waits. The state has that package's names and shapes.
"""

from collections.abc import Iterator
from typing import Any

import torch

from nbkit.config import Config
from nbkit.workarounds import foreach

FIRST_D = 1e-6


class Prodigy(torch.optim.Optimizer):
    def __init__(self, groups: list[dict[str, Any]], config: Config) -> None:
        super().__init__(groups, {"d": FIRST_D, "d_numerator": 0.0, "k": 0})
        self._config = config

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        config, shared = self._config, self.param_groups[0]
        if not (rate := shared["lr"]):
            return
        count = shared["k"] + 1
        if config.prodigy_bias_correction:
            rate *= (1 - config.adam_beta2**count) ** 0.5 / (1 - config.adam_beta1**count)
        d = torch.as_tensor(shared["d"], dtype=torch.float64, device=shared["params"][0].device)
        d, numerator = self._update(rate, d, shared["d_numerator"])
        shared |= {"d": d, "d_numerator": numerator, "k": count}

    def _update(self, rate: float, d: torch.Tensor, numerator: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """Moves the weights, and returns the next `d` and its numerator."""
        config = self._config
        beta1, beta2 = config.adam_beta1, config.adam_beta2
        beta3 = beta2**0.5 if config.prodigy_beta3 is None else config.prodigy_beta3
        size, progress, sums = (d * rate).float(), [], []
        for decay, weights, state in self._batches():
            grads = [each.grad for each in weights]
            if decay and not config.prodigy_decouple:
                grads = foreach.add(grads, weights, alpha=decay)
            grads = foreach.mul(grads, d.float())
            foreach.lerp_(state["exp_avg"], grads, 1 - beta1)
            foreach.mul_(state["exp_avg_sq"], beta2)
            foreach.addcmul_(state["exp_avg_sq"], grads, grads, 1 - beta2)
            grads = [each.flatten() for each in grads]
            moved = foreach.sub(state["p0"], [each.flatten() for each in weights])
            progress.append(torch.cat(foreach.mul(moved, grads)).sum())
            foreach.mul_(grads, (d.float() if config.prodigy_safeguard_warmup else size) / FIRST_D)
            foreach.mul_(state["s"], beta3)
            foreach.add_(state["s"], grads)
            sums += foreach.norm(state["s"], 1)
        numerator = beta3 * numerator + d * rate / FIRST_D * torch.stack(progress).sum()
        # Before any gradient this is 0 / 0, which `fmax` ignores.
        d = torch.fmax(d, config.prodigy_d_coef * numerator / torch.stack(sums).sum())
        for decay, weights, state in self._batches():
            spreads = foreach.sqrt(state["exp_avg_sq"])
            foreach.add_(spreads, (d * config.adam_epsilon).float(), alpha=1)
            changes = foreach.div(state["exp_avg"], spreads)
            if decay and config.prodigy_decouple:
                foreach.add_(changes, weights, alpha=decay)
            foreach.mul_(changes, size)
            foreach.sub_(weights, changes)
        return d, numerator

    def _first_state(self, weight: torch.Tensor) -> dict[str, torch.Tensor]:
        return {"p0": weight.flatten().clone(), "s": weight.new_zeros(weight.numel())}

    def _batches(self) -> Iterator[tuple[float, list[Any], dict[str, list[torch.Tensor]]]]:
        """A weight decay, tensors that are updated together, and their state. A whole model has no room for copies."""
        for group in self.param_groups:
            weights = [each for each in group["params"] if each.grad is not None]
            for each in weights:
                own = self.state[each] = self.state[each] or self._first_state(each)
                # The package keeps no `exp_avg` while beta1 is 0.
                own |= {name: torch.zeros_like(each) for name in ("exp_avg", "exp_avg_sq") if name not in own}
            for batch in filter(None, [[each] for each in weights] if self._config.is_full_fine_tune else [weights]):
                names = self.state[batch[0]]
                yield group["weight_decay"], batch, {name: [self.state[each][name] for each in batch] for name in names}
