"""The updates of PyTorch's optimizers, with every hyperparameter in a tensor.

PyTorch's own take Python numbers, which tracing would build in. These compute in float32, and round only what
they store.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor

from ranvier.errors import UnsupportedError

Options = Mapping[str, Any]
"""One of an optimizer's `param_groups`."""
Tensors = Mapping[str, Tensor]

_LOG_OF_ZERO = -100.0
_SAFE = 2.0**-110, 2.0**110
"""Within this range the chip's square roots need no guards, and what lies outside it changes no update."""


def _blend(slot: Tensor, kept: Tensor, added: Tensor) -> Tensor:
    return slot.copy_(slot.float() * kept + added).float()


@dataclass(frozen=True, slots=True)
class Sgd:
    """The fields are those options that change which arithmetic is done."""

    OPTIONS: ClassVar = ("lr", "momentum", "dampening", "weight_decay")
    """Those that reach the device as numbers."""

    has_momentum: bool
    dampens: bool
    decays: bool
    nesterov: bool
    maximize: bool

    @property
    def slots(self) -> tuple[str, ...]:
        """The tensors that the optimizer keeps for each parameter, under PyTorch's names."""
        return ("momentum_buffer",) if self.has_momentum else ()

    @staticmethod
    def coefficients(options: Options) -> dict[str, float]:
        return {name: float(options[name]) for name in Sgd.OPTIONS}

    @staticmethod
    def schedule(given: Tensors, steps: Tensor) -> Tensors:
        """What depends on how many steps each parameter has taken, this one included."""
        return {"share": torch.where(steps > 1, 1 - given["dampening"], 1)}

    def update(self, weight: Tensor, gradient: Tensor, slots: Tensors, given: Tensors) -> Tensor:
        """The new weight. The slots change in place."""
        gradient = -gradient if self.maximize else gradient
        if self.decays:
            gradient = gradient + given["weight_decay"] * weight
        if self.has_momentum:
            added = given["share"] * gradient if self.dampens else gradient
            velocity = _blend(slots["momentum_buffer"], given["momentum"], added)
            gradient = gradient + given["momentum"] * velocity if self.nesterov else velocity
        return gradient * -given["lr"] + weight


@dataclass(frozen=True, slots=True)
class Adam:
    OPTIONS: ClassVar = ("lr", "betas", "eps", "weight_decay")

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
            given |= {f"beta{index}": beta, f"log_beta{index}": math.log(beta) if beta else _LOG_OF_ZERO}
        given |= {"share1": 1 - given["beta1"], "root_share2": math.sqrt(1 - given["beta2"])}
        return given | {"retained": 1 - given["lr"] * given["weight_decay"]}

    @staticmethod
    def schedule(given: Tensors, steps: Tensor) -> Tensors:
        first, second = (-torch.expm1(steps.clamp(min=1) * given[name]) for name in ("log_beta1", "log_beta2"))
        root = second.sqrt()
        return {"rate": -given["lr"] * root / first, "floor": given["eps"] * root}

    def update(self, weight: Tensor, gradient: Tensor, slots: Tensors, given: Tensors) -> Tensor:
        gradient = -gradient if self.maximize else gradient
        if self.decays and self.decoupled:
            weight = weight * given["retained"]
        elif self.decays:
            gradient = gradient + given["weight_decay"] * weight
        mean = _blend(slots["exp_avg"], given["beta1"], given["share1"] * gradient)
        square = _blend(slots["exp_avg_sq"], given["beta2"], (given["root_share2"] * gradient).square())
        if self.amsgrad:
            square = slots["max_exp_avg_sq"].copy_(torch.maximum(slots["max_exp_avg_sq"], square)).float()
        # The Vector engine is busy, and divides slowly. This way the Scalar engine does it, with a single table.
        inverse = square.clamp(*_SAFE).rsqrt()
        damping = (inverse * given["floor"].clamp(0, _SAFE[1] ** 0.5) + 1).rsqrt().square()
        return mean * given["rate"] * inverse * damping + weight


Update = Sgd | Adam


def update_for(optimizer: torch.optim.Optimizer, options: Options) -> Update:
    """A subclass may update in any way, so only the classes themselves are known."""
    kind = type(optimizer)
    if kind is torch.optim.SGD:
        return Sgd(*(bool(options[name]) for name in ("momentum", "dampening", "weight_decay", "nesterov", "maximize")))
    if kind in (torch.optim.Adam, torch.optim.AdamW):
        decoupled = options["decoupled_weight_decay"]
        return Adam(bool(options["weight_decay"]), decoupled, options["amsgrad"], options["maximize"])
    raise UnsupportedError(
        "unsupported-op",
        f"compile_step takes torch.optim's SGD, Adam and AdamW, but not {kind.__qualname__}. Use one of those, or "
        'torch.compile(model, backend="ranvier"), with which any optimizer runs on the host.',
    )
