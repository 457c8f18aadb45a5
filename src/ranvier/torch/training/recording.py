"""Runs a training step on stand-ins for the model's tensors, and records it as one functional graph."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor, fx, nn
from torch._dispatch.python import enable_python_dispatcher
from torch._subclasses import FakeTensorMode
from torch._subclasses.functional_tensor import FunctionalTensorMode, dispatch_functionalize
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from torch.nn.utils.stateless import _reparametrize_module
from torch.utils import _pytree as pytree

from ranvier.errors import Error, InputError
from ranvier.frontends.torch import Captured
from ranvier.frontends.torch.sources import RecordLines
from ranvier.torch.calling.outputs import Layout, describe
from ranvier.torch.capture import explain_failure, name_of, quietly
from ranvier.torch.training.groups import Group
from ranvier.torch.training.stand_ins import StandIns


def model_tensors(model: nn.Module) -> dict[str, Tensor]:
    return dict(model.named_parameters()) | dict(model.named_buffers())


@dataclass(eq=False)
class Recording:
    """One call of the user's `function`. `stored` holds the tensors of the model and of the optimizer, by name."""

    function: Callable[..., Any]
    example: tuple[Sequence[Any], Mapping[str, Any]]
    model: nn.Module
    optimizer: torch.optim.Optimizer
    groups: Sequence[Group]
    stored: Mapping[str, Tensor]
    layout: Layout = field(default_factory=dict)
    _called: set[str] = field(default_factory=set)

    def capture(self, input_names: Sequence[str], on_device: Collection[str]) -> Captured:
        """The tensors that the step writes are state, and so are those `on_device`. The others are weights."""
        inputs = [leaf for leaf in pytree.tree_leaves(self.example) if isinstance(leaf, Tensor)]
        module = self._trace([*inputs, *self.stored.values()])
        placeholders = module.graph.find_nodes(op="placeholder")
        results = pytree.tree_leaves(module.graph.output_node().args)
        names = dict(zip(placeholders, [*input_names, *self.stored], strict=True))
        latest, outputs = dict(zip(placeholders, results, strict=False)), results[len(placeholders) :]
        updates = {node: new for node, new in latest.items() if new is not node}
        handed_on = {*outputs, *updates.values()}
        state, weights = {}, {}
        for node, tensor in zip(placeholders[len(inputs) :], self.stored.values(), strict=True):
            is_read = node in handed_on or any(user.op != "output" for user in node.users)
            if node in updates or (is_read and names[node] in on_device):
                state[node] = tensor
            elif is_read:
                weights[node] = tensor
        updates = {node: node for node in state} | updates
        return Captured(
            module, placeholders[: len(inputs)], outputs, names, weights, {}, state, updates, name_of(self.function)
        )

    def _trace(self, tensors: Sequence[Tensor]) -> fx.GraphModule:
        mode = FakeTensorMode(shape_env=ShapeEnv(), static_shapes=True, allow_non_fake_inputs=True)
        # Without oneDNN, recurrent layers are matmuls and not its opaque kernel.
        portable = torch.backends.mkldnn.flags(enabled=False, allow_tf32=None, fp32_precision=None)
        functional = dispatch_functionalize(self._run, FunctionalTensorMode())
        # Libraries such as Transformers skip their checks of a tensor's values when PyTorch says that it is compiling.
        compiling = torch.compiler._compile_session_context()
        try:
            with mode, enable_python_dispatcher(), portable, compiling, fx.traceback.preserve_node_meta(), quietly():
                fakes = [torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu") for tensor in tensors]
                module: fx.GraphModule = make_fx(functional)(*fakes)
        except Error:
            raise
        except Exception as error:
            raise explain_failure(error, self.function) from error
        return module

    def _run(self, *tensors: Tensor) -> list[Tensor]:
        """The latest value of each of `tensors`, and then the function's results."""
        inputs = tensors[: len(tensors) - len(self.stored)]
        supply = iter(inputs)
        args, kwargs = pytree.tree_map_only(Tensor, lambda _: next(supply), self.example)
        given = dict(zip(self.stored, tensors[len(inputs) :], strict=True))
        stand_ins = {
            name: nn.Parameter(given[name], real.requires_grad) if isinstance(real, nn.Parameter) else given[name]
            for name, real in self.stored.items()
        }
        members = {name: stand_ins[name] for name in model_tensors(self.model)}
        by_identity = {id(self.stored[name]): stand_in for name, stand_in in members.items()}
        results: list[Tensor] = []
        with (
            _reparametrize_module(self.model, members, tie_weights=True),
            self._optimizer_replaced(stand_ins),
            RecordLines(),
            StandIns(by_identity),
        ):
            self.layout = describe(self.function(*args, **kwargs), results)
        self._check_gradients(stand_ins)
        assigned = {name: tensor for name, tensor in members.items() if tensor is not stand_ins[name]}
        return [*inputs, *(given | assigned).values(), *results]

    @contextmanager
    def _optimizer_replaced(self, stand_ins: Mapping[str, Tensor]) -> Iterator[None]:
        def step(closure: Callable[[], Any] | None = None) -> Any:
            self._called.add("step")
            loss = closure and closure()
            for group in self.groups:
                group.step(stand_ins)
            return loss

        def noting(zero_grad: Callable[..., None]) -> Callable[..., None]:
            def noted(*args: Any, **kwargs: Any) -> None:
                self._called.add("zero_grad")
                zero_grad(*args, **kwargs)

            return noted

        vars(step)["_wrapped_by_lr_sched"] = True
        before = [dict(group.options) for group in self.groups]
        with ExitStack() as stack:
            stack.enter_context(patch.object(self.optimizer, "step", step))
            for owner in self.optimizer, self.model:
                stack.enter_context(patch.object(owner, "zero_grad", noting(owner.zero_grad)))
            yield
        for group, old in zip(self.groups, before, strict=True):
            if changed := [key for key, value in group.options.items() if value is not old.get(key)]:
                raise InputError(
                    "trace-failed",
                    f"{name_of(self.function)} sets the optimizer's {changed[0]}, but its Python runs only when it "
                    "is traced. Call scheduler.step(), or change the option, between calls of the compiled step.",
                )

    def _check_gradients(self, stand_ins: Mapping[str, Tensor]) -> None:
        """Gradients last for one call, so a step must not count on finding those of the last."""
        is_left = any(stand_ins[name].grad is not None for group in self.groups for name in group.parameters)
        if is_left and (missing := sorted({"step", "zero_grad"} - self._called)):
            raise InputError(
                "trace-failed",
                f"{name_of(self.function)} makes gradients, but does not call optimizer.{missing[0]}(). Gradients "
                "last for one call: call it there, and to accumulate them, loop over the batches inside the step.",
            )
