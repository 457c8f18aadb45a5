"""An optimizer's state as named tensors that can stay on the device."""

from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from ranvier.errors import InputError, UnsupportedError
from ranvier.torch.training.updates import Adam, Options, Tensors, Update, update_for


@dataclass(frozen=True, eq=False)
class Group:
    """One of an optimizer's `param_groups`. Its parameters share a tensor of coefficients and one of step counts."""

    name: str
    optimizer: torch.optim.Optimizer
    options: Options
    update: Update
    parameters: Mapping[str, Tensor]

    @property
    def coefficients_name(self) -> str:
        return f"{self.name}:coefficients"

    @property
    def steps_name(self) -> str:
        return f"{self.name}:steps"

    def coefficients(self) -> Tensor:
        return torch.tensor(list(self.update.coefficients(self.options).values()), dtype=torch.float32, device="cpu")

    def tensors(self) -> dict[str, Tensor]:
        """The state that the optimizer now has. What it has not yet made is zero."""
        tensors, steps = {self.coefficients_name: self.coefficients()}, []
        for name, parameter in self.parameters.items():
            state = self.optimizer.state.get(parameter, {})
            for slot in self.update.slots:
                zeros = parameter.new_zeros(()).expand(parameter.shape)
                tensors[f"{name}:{slot}"] = zeros if state.get(slot) is None else state[slot]
            steps.append(float(state.get("step", state.get("momentum_buffer") is not None)))
        return tensors | {self.steps_name: torch.tensor(steps, dtype=torch.float32, device="cpu")}

    def restore(self, tensors: Tensors) -> None:
        """The inverse of `tensors`."""
        for (name, parameter), steps in zip(self.parameters.items(), tensors.get(self.steps_name, ()), strict=False):
            slots = {slot: tensors[f"{name}:{slot}"] for slot in self.update.slots if f"{name}:{slot}" in tensors}
            if slots and steps > 0:
                counted = {"step": steps.clone()} if isinstance(self.update, Adam) else {}
                self.optimizer.state[parameter].update(counted | slots)

    @torch.no_grad()
    def step(self, tensors: Tensors) -> None:
        """Updates in place the stand-ins for those of the parameters that have gradients."""
        moved = [tensors[name].grad is not None for name in self.parameters]
        if not any(moved):
            return
        names = self.update.coefficients(self.options)
        given = dict(zip(names, tensors[self.coefficients_name].unbind(), strict=True))
        scheduled: Tensors = {}
        if self.update.slots:
            steps = tensors[self.steps_name].add_(1 if all(moved) else torch.tensor(moved))
            scheduled = self.update.schedule(given, steps)
        for index, name in enumerate(self.parameters):
            weight = tensors[name]
            if weight.grad is not None:
                slots = {slot: tensors[f"{name}:{slot}"] for slot in self.update.slots}
                own = given | {key: values[index] for key, values in scheduled.items()}
                weight.copy_(self.update.update(weight.float(), weight.grad.float(), slots, own))


def groups_of(optimizer: torch.optim.Optimizer, model: nn.Module) -> list[Group]:
    names = {parameter: name for name, parameter in model.named_parameters()}
    groups = []
    for index, options in enumerate(optimizer.param_groups):
        for parameter in options["params"]:
            if parameter not in names:
                raise InputError(
                    "wrong-weights",
                    f"the optimizer has a parameter of shape {list(parameter.shape)} that the model does not. Make the "
                    "optimizer from model.parameters(), and put several modules in one nn.ModuleList.",
                )
            if parameter.is_complex():
                problem = f"the parameter {names[parameter]} is complex. Store it with torch.view_as_real."
                raise UnsupportedError("unsupported-type", problem)
        parameters = {names[parameter]: parameter for parameter in options["params"]}
        groups.append(Group(f"group {index}", optimizer, options, update_for(optimizer, options), parameters))
    return groups
