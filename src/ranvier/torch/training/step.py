"""`compile_step`, and the step that it returns."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils import _pytree as pytree

from ranvier import api, flags
from ranvier.base.torch_tensors import to_array, to_tensor
from ranvier.errors import InputError, UnsupportedError
from ranvier.frontends.torch import SEED, has_values, to_model
from ranvier.graph import build
from ranvier.graph.ir import SEED_SHAPE, Graph, Model
from ranvier.options import Settings
from ranvier.runtime.package import Package
from ranvier.torch.calling.arguments import Arguments
from ranvier.torch.calling.outputs import Layout, rebuild
from ranvier.torch.training.groups import Group, groups_of
from ranvier.torch.training.recording import Recording, model_tensors


def compile_step(
    function: Callable[..., Any],
    model: nn.Module,
    optimizer: torch.optim.Optimizer,
    *,
    compiler_args: str | Sequence[str] | None = None,
) -> "CompiledStep":
    """Makes one program of `function`: its forward pass, `loss.backward()` and `optimizer.step()`.

    It is compiled at the first call with each set of shapes. From then on the model's and the optimizer's tensors
    change only on the device, until `read_back()`.
    """
    if not (callable(function) and isinstance(model, nn.Module) and isinstance(optimizer, torch.optim.Optimizer)):
        kinds = ", ".join(type(argument).__name__ for argument in (function, model, optimizer))
        raise InputError("wrong-inputs", f"compile_step takes a function, a module and an optimizer, not {kinds}.")
    if isinstance(model, nn.parallel.DistributedDataParallel):
        advice = "Give the module inside it, and call torch.distributed.all_reduce on each gradient in the step."
        raise UnsupportedError("unsupported-op", f"DistributedDataParallel reduces on the host. {advice}")
    for name, tensor in model_tensors(model).items():
        if type(tensor) not in (Tensor, nn.Parameter) or not has_values(tensor):
            advice = 'Load the weights first; for a DTensor, use torch.compile(model, backend="ranvier").'
            raise InputError("wrong-weights", f"{name} is not a plain tensor with values. {advice}")
    groups_of(optimizer, model)
    return CompiledStep(function, model, optimizer, flags.parse(compiler_args))


@dataclass(frozen=True, slots=True)
class _Variant:
    """The step for one set of shapes. After its results, the package gives the new value of each written input."""

    package: Package
    layout: Layout
    is_complex: Sequence[bool]
    written_inputs: Sequence[int]


class CompiledStep:
    """Call it as the function was called."""

    def __init__(
        self, function: Callable[..., Any], model: nn.Module, optimizer: torch.optim.Optimizer, settings: Settings
    ) -> None:
        self._function, self._model, self._optimizer, self._settings = function, model, optimizer, settings
        self._variants: dict[Hashable, _Variant] = {}
        self._holders: dict[str, Package] = {}
        """For each tensor that stays on the device, a package that has it."""
        self._coefficients: dict[str, Tensor] = {}
        self._marks = self._host_marks()

    @property
    def packages(self) -> list[Package]:
        """One for each variant of the step that has been compiled."""
        return [variant.package for variant in self._variants.values()]

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        variant = self._prepare(args, kwargs)
        inputs = [leaf for leaf in pytree.tree_leaves((args, kwargs)) if isinstance(leaf, Tensor)]
        arrays = variant.package.run(*map(to_array, inputs))
        results = [to_tensor(array, is_complex=is_it) for array, is_it in zip(arrays, variant.is_complex, strict=True)]
        for index, value in zip(reversed(variant.written_inputs), reversed(results), strict=False):
            inputs[index].detach().copy_(value)
        # A scheduler warns if it is stepped and its optimizer never was.
        vars(self._optimizer)["_opt_called"] = True
        return rebuild(variant.layout, results)

    def compile(self, *args: Any, **kwargs: Any) -> Package:
        """The package that a call with these arguments would run. No step is taken."""
        return self._prepare(args, kwargs).package

    def read_back(self) -> None:
        """Copies the device's values into the model and the optimizer, as is needed before using or saving either."""
        self._check_host_is_unchanged()
        arrays = {name: x for package in set(self._holders.values()) for name, x in package.read_state().items()}
        for name, tensor in model_tensors(self._model).items():
            if name in arrays:
                tensor.detach().copy_(to_tensor(arrays.pop(name), is_complex=tensor.is_complex()))
        tensors = {name: to_tensor(array) for name, array in arrays.items()}
        for group in groups_of(self._optimizer, self._model):
            group.restore(tensors)
        self._marks = self._host_marks()

    def upload(self) -> None:
        """Replaces the device's values with the model's and the optimizer's, as after loading a checkpoint."""
        stored = self._stored(groups_of(self._optimizer, self._model))
        for name in self._holders.keys() & stored:
            self._holders[name].write_state({name: to_array(stored[name])})
        for package in self.packages:
            package.replace_weights({name: to_array(stored[name]) for name in package.weight_types})
        self._coefficients.clear()
        self._marks = self._host_marks()

    def _stored(self, groups: Sequence[Group]) -> dict[str, Tensor]:
        return model_tensors(self._model) | {name: x for group in groups for name, x in group.tensors().items()}

    def _host_marks(self) -> dict[str, Hashable]:
        """Loading the optimizer's state replaces its dictionary, and writing a tensor raises its version."""
        tensors = model_tensors(self._model).items()
        return {"the optimizer": id(self._optimizer.state)} | {name: (x.data_ptr(), x._version) for name, x in tensors}

    def _check_host_is_unchanged(self) -> None:
        marks = self._host_marks()
        if self._variants and (changed := [name for name in marks if marks[name] != self._marks.get(name)]):
            raise InputError(
                "wrong-state",
                f"{changed[0]} was changed on the host, but the step has its own values on the device. To replace them "
                "all with the host's, call step.upload(); to keep what was trained, call step.read_back() before the "
                "change as well.",
            )
        self._marks = marks

    def _prepare(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> _Variant:
        self._check_host_is_unchanged()
        groups, arguments = groups_of(self._optimizer, self._model), Arguments.of(self._function, args, kwargs)
        key = (
            arguments.tensors,
            *arguments.frozen.items(),
            *((x.shape, x.dtype) for x in pytree.tree_leaves((args, kwargs)) if isinstance(x, Tensor)),
            *((group.update, *group.parameters) for group in groups),
            *(module.training for module in self._model.modules()),
            *(parameter.requires_grad for parameter in self._model.parameters()),
            torch.is_autocast_enabled("cpu") and torch.get_autocast_dtype("cpu"),
        )
        if key not in self._variants:
            variant = self._compile((args, kwargs), arguments, groups)
            self._variants[key] = variant
        for group in groups:
            name, values = group.coefficients_name, group.coefficients()
            if name in self._holders and not (name in self._coefficients and values.equal(self._coefficients[name])):
                self._holders[name].write_state({name: to_array(values)})
                self._coefficients[name] = values
        return self._variants[key]

    def _compile(self, example: Any, arguments: Arguments, groups: Sequence[Group]) -> _Variant:
        recording = Recording(self._function, example, self._model, self._optimizer, groups, self._stored(groups))
        captured = recording.capture(arguments.tensors, {*self._holders, *(g.coefficients_name for g in groups)})
        model = to_model(captured)
        state = {captured.names[node]: tensor for node, tensor in captured.state.items()}
        if any(getattr(parameter.op, "name", "") == SEED for parameter in model.graph.parameters):
            model, state[SEED] = _keeping_seed(model), torch.randint(1 << 32, SEED_SHAPE).to(torch.uint32)
        package = api.build(model, self._settings, {n: to_array(x) for n, x in state.items() if n not in self._holders})
        if self._holders:
            package.share_state(next(iter(self._holders.values())))
        self._holders |= dict.fromkeys(state, package)
        # An earlier variant may have packed, as a fixed weight, a tensor that this one changes.
        self._variants = {
            key: v for key, v in self._variants.items() if state.keys().isdisjoint(v.package.weight_types)
        }
        written = {index: node for index, node in enumerate(captured.inputs) if node in captured.updates}
        is_complex = [node.meta["val"].is_complex() for node in (*captured.outputs, *written.values())]
        return _Variant(package, recording.layout, is_complex, list(written))


def _keeping_seed(model: Model) -> Model:
    """Makes state of the seed, which is the last parameter. Each step leaves the generator a new key."""
    parameters, outputs = model.graph.parameters, model.graph.outputs
    seed = len(parameters) - 1
    return replace(
        model,
        graph=Graph(parameters, (*outputs, build.add(parameters[seed], 1))),
        aliases={**model.aliases, len(outputs): seed},
        state=model.state | {seed},
    )
