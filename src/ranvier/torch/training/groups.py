"""An optimizer's state as named tensors that can stay on the device."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import compress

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
    coefficient_names: Sequence[str]

    @property
    def coefficients_name(self) -> str:
        return f"{self.name}:coefficients"

    @property
    def steps_name(self) -> str:
        return f"{self.name}:steps"

    def coefficients(self) -> Tensor:
        return torch.tensor(list(self.update.coefficients(self.options).values()), dtype=torch.float32, device="cpu")

    def steps(self) -> Tensor:
        """How many steps each parameter has taken. Of SGD, only whether it has taken any is known, or matters."""
        states = (self.optimizer.state.get(parameter, {}) for parameter in self.parameters.values())
        counts = [float(state.get("step", state.get("momentum_buffer") is not None)) for state in states]
        return torch.tensor(counts, dtype=torch.float32, device="cpu")

    def own_tensors(self) -> dict[str, Tensor]:
        """What the device needs that the optimizer keeps in another form."""
        return {self.coefficients_name: self.coefficients(), self.steps_name: self.steps()}

    def slots(self, spare: dict[str, Tensor]) -> dict[str, Tensor]:
        """The optimizer's tensors. For those that it has not yet made, `spare` gains zeros."""
        tensors = {}
        for name, parameter in self.parameters.items():
            for slot in self.update.slots if parameter.requires_grad else ():
                key, tensor = f"{name}:{slot}", self.optimizer.state.get(parameter, {}).get(slot)
                if tensor is None and (key not in spare or spare[key].dtype != parameter.dtype):
                    spare[key] = torch.zeros(parameter.shape, dtype=parameter.dtype, device="cpu")
                tensors[key] = spare[key] if tensor is None else tensor
        return tensors

    def state_in(self, tensors: Tensors) -> dict[Tensor, dict[str, Tensor]]:
        """The optimizer's state in its own form, for the step's hooks to see."""
        state = {}
        for index, (name, parameter) in enumerate(self.parameters.items()):
            slots = {slot: tensors[f"{name}:{slot}"] for slot in self.update.slots if f"{name}:{slot}" in tensors}
            state[parameter] = slots | ({"step": tensors[self.steps_name][index]} if self._counts_steps else {})
        return state

    def advance(self, moved: Mapping[str, int], spare: dict[str, Tensor]) -> None:
        """Does to the optimizer's state what a step does, but for the arithmetic."""
        for name, parameter in self.parameters.items():
            if name in moved and self.update.slots:
                state = self.optimizer.state[parameter]
                if self._counts_steps:
                    state["step"] = torch.tensor(float(state.get("step", 0)) + moved[name], device="cpu")
                for slot in self.update.slots:
                    if state.get(slot) is None:
                        state[slot] = spare.pop(f"{name}:{slot}")

    @property
    def _counts_steps(self) -> bool:
        return isinstance(self.update, Adam)

    @torch.no_grad()
    def step(self, tensors: Tensors) -> list[str]:
        """Updates in place the parameters that have gradients, and gives their names."""
        moved = [parameter.grad is not None for parameter in self.parameters.values()]
        if not any(moved):
            return []
        given = dict(zip(self.coefficient_names, tensors[self.coefficients_name].unbind(), strict=True))
        scheduled: Tensors = {}
        if self.update.slots:
            steps = tensors[self.steps_name].add_(1 if all(moved) else torch.tensor(moved))
            scheduled = self.update.schedule(given, steps)
        for index, (name, weight) in enumerate(self.parameters.items()):
            if weight.grad is not None:
                slots = {slot: tensors[f"{name}:{slot}"] for slot in self.update.slots}
                own = given | {key: values[index] for key, values in scheduled.items()}
                weight.copy_(self.update.update(weight.float(), weight.grad.float(), slots, own))
        return list(compress(self.parameters, moved))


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
        update = update_for(optimizer, options)
        groups.append(Group(f"group {index}", optimizer, options, update, parameters, [*update.coefficients(options)]))
    return groups
