"""Records a training step, with the optimizer's own arithmetic replaced by one that takes its options as tensors."""

from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor, nn

from ranvier.errors import InputError, UnsupportedError
from ranvier.frontends.torch import Captured, Recording, Sealed, Subject, Used, record
from ranvier.torch.training.groups import Group


@dataclass(eq=False)
class StepRecorder:
    """`subject.named` has the optimizer's tensors."""

    subject: Subject
    model: nn.Module
    optimizer: torch.optim.Optimizer
    groups: Sequence[Group]
    reads_options: bool = False
    """Whether the user's own code looks at a rate or another option, whose value is then built in."""
    moved: Counter[str] = field(default_factory=Counter)
    """How often the optimizer updates each parameter."""
    clears_first: bool = False
    """Whether the step begins by dropping any gradients."""
    _events: list[str] = field(default_factory=list)

    def record(self) -> Recording:
        with self._optimizer_replaced():
            subject = replace(self.subject, call=self._call)
            try:
                with self._options_sealed():
                    recording = record(subject)
            except (Used, InputError):
                self.reads_options = True
                recording = record(subject)
        own = set(map(id, self.model.parameters()))
        for tensor in recording.with_gradients:
            if id(tensor) not in own:
                raise InputError(
                    "wrong-weights",
                    f"the step uses a tensor of shape {list(tensor.shape)} that needs a gradient and is not in the "
                    "model. Give compile_step an nn.ModuleList of all the modules that the step calls.",
                )
        return recording

    def _call(self, inputs: list[Tensor]) -> tuple[list[Tensor], Any]:
        self._events.clear()
        self.moved.clear()
        options = [dict(group.options) for group in self.groups]
        state = {parameter: dict(slots) for parameter, slots in self.optimizer.state.items()}
        for parameter in self.model.parameters():
            parameter.grad = None
        result = self.subject.call(inputs)
        for group, old in zip(self.groups, options, strict=True):
            if changed := [key for key, value in group.options.items() if value is not old.get(key)]:
                raise InputError(
                    "trace-failed",
                    f"{self.subject.name} sets the optimizer's {changed[0]}, but its Python runs only when it "
                    "is traced. Call scheduler.step(), or change the option, between calls of the compiled step.",
                )
        if any(self.optimizer.state.get(key, {}).get(slot) is not x for key in state for slot, x in state[key].items()):
            problem = f"{self.subject.name} replaces or removes some of the optimizer's state"
            raise UnsupportedError("untraceable-effect", f"{problem}. Write it in place, or do that between steps.")
        self._check_gradients()
        return result

    def _check_gradients(self) -> None:
        """Gradients last for one call, so a step must not count on finding those of the last."""
        self.clears_first = self._events[:1] == ["cleared nothing"]
        is_cleared = self.clears_first or self._events[-1:] == ["cleared"]
        if self._has_gradients() and not (is_cleared and "step" in self._events):
            missing = "step" if is_cleared else "zero_grad"
            raise InputError(
                "trace-failed",
                f"{self.subject.name} makes gradients, but does not call optimizer.{missing}(). Gradients "
                "last for one call: call it there, and to accumulate them, loop over the batches inside the step.",
            )

    def _has_gradients(self) -> bool:
        return any(x.grad is not None for group in self.groups for x in group.parameters.values())

    @contextmanager
    def _options_sealed(self) -> Iterator[None]:
        with ExitStack() as stack:
            for group in self.groups:
                stack.enter_context(_items_set(group.options, dict.fromkeys(group.update.OPTIONS, Sealed())))
            yield

    @contextmanager
    def _optimizer_replaced(self) -> Iterator[None]:
        @torch.optim.Optimizer.profile_hook_step  # This runs the optimizer's hooks.
        def update(optimizer: Any, closure: Callable[[], Any] | None = None) -> Any:
            with torch.enable_grad():
                loss = closure and closure()
            self._events.append("step")
            for group in self.groups:
                self.moved.update(group.step(self.subject.named))
            return loss

        def step(*args: Any, **kwargs: Any) -> Any:
            return update(self.optimizer, *args, **kwargs)

        def noting(zero_grad: Callable[..., None]) -> Callable[..., None]:
            def noted(*args: Any, **kwargs: Any) -> None:
                self._events.append("cleared" if self._has_gradients() else "cleared nothing")
                zero_grad(*args, **kwargs)

            return noted

        vars(step)["_wrapped_by_lr_sched"] = True
        state: defaultdict[Tensor, Any] = defaultdict(dict)
        for group in self.groups:
            state.update(group.state_in(self.subject.named))
        with ExitStack() as stack:
            stack.enter_context(patch.object(self.optimizer, "step", step))
            stack.enter_context(patch.object(self.optimizer, "state", state))
            for owner in self.optimizer, self.model:
                stack.enter_context(patch.object(owner, "zero_grad", noting(owner.zero_grad)))
            yield


@contextmanager
def _items_set(items: Any, values: Mapping[str, Any]) -> Iterator[None]:
    old = {key: items[key] for key in values}
    items.update(values)
    try:
        yield
    finally:
        items.update(old)


def with_state(graph: Captured, names: Collection[str]) -> Captured:
    """Weights with those names become state that the step leaves as it is."""
    moved = {node: tensor for node, tensor in graph.weights.items() if graph.names[node] in names}
    weights = {node: tensor for node, tensor in graph.weights.items() if node not in moved}
    updates = {**{node: node for node in moved}, **graph.updates}
    return replace(graph, weights=weights, state={**graph.state, **moved}, updates=updates)
