"""The updates of PyTorch's optimizers, with every hyperparameter in a tensor.

PyTorch's own take Python numbers, which tracing would build in. These also compute in float32 and round once.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ranvier.errors import UnsupportedError

Options = Mapping[str, Any]
"""One of an optimizer's `param_groups`."""
Tensors = Mapping[str, Tensor]

_LOG_OF_ZERO = -100.0


@dataclass(frozen=True, slots=True)
class Sgd:
    """The fields are those options that change which arithmetic is done."""

    has_momentum: bool
    decays: bool
    nesterov: bool
    maximize: bool

    @property
    def slots(self) -> tuple[str, ...]:
        """The tensors that the optimizer keeps for each parameter, under PyTorch's names."""
        return ("momentum_buffer",) if self.has_momentum else ()

    @staticmethod
    def coefficients(options: Options) -> dict[str, float]:
        return {name: float(options[name]) for name in ("lr", "momentum", "dampening", "weight_decay")}

    @staticmethod
    def schedule(given: Tensors, steps: Tensor) -> Tensors:
        """What depends on how many steps each parameter has taken, this one included."""
        return {"share": torch.where(steps > 1, 1 - given["dampening"], 1)}

    def update(self, weight: Tensor, gradient: Tensor, slots: Tensors, given: Tensors) -> tuple[Tensor, Tensors]:
        gradient = -gradient if self.maximize else gradient
        if self.decays:
            gradient = gradient + given["weight_decay"] * weight
        if self.has_momentum:
            velocity = given["momentum"] * slots["momentum_buffer"] + given["share"] * gradient
            gradient = gradient + given["momentum"] * velocity if self.nesterov else velocity
            slots = {"momentum_buffer": velocity}
        return gradient * -given["lr"] + weight, slots


@dataclass(frozen=True, slots=True)
class Adam:
    decays: bool
    decoupled: bool
    amsgrad: bool
    maximize: bool

    @property
    def slots(self) -> tuple[str, ...]:
        return ("exp_avg", "exp_avg_sq", *(["max_exp_avg_sq"] if self.amsgrad else []))

    @staticmethod
    def coefficients(options: Options) -> dict[str, float]:
        """Betas are close to 1, so whatever depends on the difference is worked out here, in float64."""
        given = {name: float(options[name]) for name in ("lr", "eps", "weight_decay")}
        for index, beta in enumerate(map(float, options["betas"]), 1):
            given |= {f"beta{index}": beta, f"share{index}": 1 - beta}
            given[f"log_beta{index}"] = math.log(beta) if beta else _LOG_OF_ZERO
        return given | {"retained": 1 - given["lr"] * given["weight_decay"]}

    @staticmethod
    def schedule(given: Tensors, steps: Tensor) -> Tensors:
        first, second = (-torch.expm1(steps.clamp(min=1) * given[name]) for name in ("log_beta1", "log_beta2"))
        root = second.sqrt()
        return {"rate": -given["lr"] * root / first, "floor": given["eps"] * root}

    def update(self, weight: Tensor, gradient: Tensor, slots: Tensors, given: Tensors) -> tuple[Tensor, Tensors]:
        gradient = -gradient if self.maximize else gradient
        if self.decays and self.decoupled:
            weight = weight * given["retained"]
        elif self.decays:
            gradient = gradient + given["weight_decay"] * weight
        mean = given["beta1"] * slots["exp_avg"] + given["share1"] * gradient
        square = given["beta2"] * slots["exp_avg_sq"] + given["share2"] * gradient * gradient
        new = {"exp_avg": mean, "exp_avg_sq": square}
        if self.amsgrad:
            new["max_exp_avg_sq"] = square = torch.maximum(slots["max_exp_avg_sq"], square)
        return mean / (square.sqrt() + given["floor"]) * given["rate"] + weight, new


Update = Sgd | Adam


def update_for(optimizer: torch.optim.Optimizer, options: Options) -> Update:
    """A subclass may update in any way, so only the classes themselves are known."""
    kind = type(optimizer)
    if kind is torch.optim.SGD:
        return Sgd(bool(options["momentum"]), bool(options["weight_decay"]), options["nesterov"], options["maximize"])
    if kind in (torch.optim.Adam, torch.optim.AdamW):
        decoupled = options["decoupled_weight_decay"]
        return Adam(bool(options["weight_decay"]), decoupled, options["amsgrad"], options["maximize"])
    raise UnsupportedError(
        "unsupported-op",
        f"compile_step takes torch.optim's SGD, Adam and AdamW, but not {kind.__qualname__}. Use one of those, or "
        'torch.compile(model, backend="ranvier"), with which any optimizer runs on the host.',
    )
