"""Runs a model that keeps nothing between calls, on inputs of any shape.

Each new shape is compiled when it is first met. Text is padded to a bucket, and a batch is cut up, only where eager
PyTorch has shown that this leaves the result as it was.
"""

import shlex
import threading
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree as pytree
from transformers import PreTrainedModel

from ranvier.errors import InputError
from ranvier.runtime.package import Package
from ranvier.torch import TracedModule, dynamic_batch, trace
from ranvier.torch.errors import InputValueError
from ranvier.torch.module import runtime_of
from ranvier.transformers.common import Flags, agree, in_float32, lengthened, moved_to, takes
from ranvier.transformers.quantised.twins import unrounded

NARROWEST = 128
"""The chip's tiles have this many rows, so fewer tokens take hardly less time."""
_KEPT = 32
"""Beyond this many compiled shapes, the one that was used longest ago makes room."""

Arguments = dict[str, Any]
TokenAxes = list[list[int]] | None
"""If the tokens are padded, the axes of each output that run along them."""


@dataclass(frozen=True, slots=True)
class Shape:
    traced: TracedModule
    token_axes: TokenAxes


class Encoder:
    def __init__(self, model: PreTrainedModel, max_length: int | None, batch_size: int, flags: Flags) -> None:
        """`model` must be a copy that nobody else changes."""
        self.model, self.max_length, self.batch_size, self.flags = model, max_length, batch_size, flags
        self.shapes: dict[str, Shape] = {}
        self._unpaddable: set[str] = set()
        self._lock = threading.Lock()

    def compile_buckets(self) -> None:
        """Compiles ahead for what a tokenizer gives, if that is all that the model needs."""
        is_text = self.model.main_input_name == "input_ids" and not takes(self.model.forward, "pixel_values")
        if is_text and self.max_length and not self.model.config.sub_configs:
            for width in self._buckets(self.max_length):
                tokens = torch.arange(self.batch_size * width).view(-1, width) % self.model.config.vocab_size
                self.compile_for({"input_ids": tokens})

    def compile_for(self, arguments: Arguments) -> None:
        self._shape_for("forward", self._completed("forward", moved_to(self.model.device, arguments)))

    def joined(self) -> tuple[TracedModule | None, dict[str, TokenAxes]]:
        """One module with a method for each shape, and what else `restore` needs."""
        with self._lock:
            if not self.shapes:
                return None, {}
            numbered = enumerate(self.shapes.values())
            first, *others = (replace(runtime_of(x.traced), name=f"shape_{number}") for number, x in numbered)
            module = TracedModule.of(replace(first, others={other.name: other for other in others}))
            return module, {key: shape.token_axes for key, shape in self.shapes.items()}

    def restore(self, module: TracedModule, axes: Mapping[str, TokenAxes]) -> None:
        for key, method in zip(axes, runtime_of(module).methods.values(), strict=True):
            self.shapes[key] = Shape(TracedModule.of(replace(method, name="forward", others={})), axes[key])

    def call(self, method: str, arguments: Arguments) -> Any:
        arguments = self._completed(method, arguments)
        shape = self._shape_for(method, arguments)
        if shape.token_axes is None:
            return shape.traced(**arguments)
        length = arguments["input_ids"].shape[1]
        leaves, structure = pytree.tree_flatten(shape.traced(**self._padded(arguments, self._width(length))))
        return structure.unflatten([_trimmed(*pair, length) for pair in zip(leaves, shape.token_axes, strict=True)])

    def _completed(self, method: str, arguments: Arguments) -> Arguments:
        """With the defaults that tokenizers often spell out, so that both spellings share one compiled shape."""
        arguments = {name: value for name, value in arguments.items() if value is not None}
        for flag in ("use_cache", "output_attentions", "output_hidden_states"):
            if not arguments.get(flag) and not getattr(self.model.config, flag, False):
                arguments.pop(flag, None)
        if _has_text(arguments):
            tokens, function = arguments["input_ids"], getattr(self.model, method)
            if self.max_length and tokens.shape[1] > self.max_length:
                problem = f"the input has {tokens.shape[1]} tokens, and max_length is {self.max_length}"
                advice = "Have the tokenizer truncate it, or load the model with a larger max_length."
                raise InputValueError("too-long", f"{problem}. {advice}")
            if takes(function, "attention_mask"):
                arguments.setdefault("attention_mask", torch.ones_like(tokens))
            if takes(function, "token_type_ids") and getattr(self.model.config, "type_vocab_size", None):
                arguments.setdefault("token_type_ids", torch.zeros_like(tokens))
        return dict(sorted(arguments.items()))

    def _buckets(self, length: int) -> Iterator[int]:
        """Up to the first that holds `length` tokens."""
        width = NARROWEST
        while width < length:
            yield width
            width *= 2
        positions = getattr(self.model.config.get_text_config(), "max_position_embeddings", None) or width
        yield min(width, self.max_length or width, max(positions, length))

    def _width(self, length: int) -> int:
        return max(self._buckets(length))

    def _padded(self, arguments: Arguments, width: int) -> Arguments:
        filling = {"input_ids": getattr(self.model.config.get_text_config(), "pad_token_id", None) or 0}
        return arguments | {
            name: lengthened(x, width, filling.get(name, 0)) for name, x in _by_token(arguments).items()
        }

    def _shape_for(self, method: str, arguments: Arguments) -> Shape:
        with self._lock:
            if _has_text(arguments) and "attention_mask" in _by_token(arguments):
                padded = self._padded(arguments, self._width(arguments["input_ids"].shape[1]))
                if shape := self._known(f"padded {method}", padded):
                    return shape
                if (key := _key(method, padded)) not in self._unpaddable:
                    if (axes := self._token_axes(method, arguments)) is not None:
                        return self._compile(f"padded {method}", method, padded, axes)
                    self._unpaddable.add(key)
            return self._known(method, arguments) or self._compile(method, method, arguments, None)

    def _known(self, label: str, arguments: Arguments) -> Shape | None:
        for key in (_key(label, arguments, any_batch=True), _key(label, arguments)):
            if key in self.shapes:
                self.shapes[key] = self.shapes.pop(key)
                return self.shapes[key]
        return None

    def _compile(self, label: str, method: str, arguments: Arguments, axes: TokenAxes) -> Shape:
        function = self.model if method == "forward" else getattr(self.model, method)
        is_meta = self.model.device.type == "meta"
        traced, key = None, _key(label, arguments)
        if not is_meta and len({x.shape[:1] for x in pytree.tree_leaves(arguments) if isinstance(x, Tensor)}) == 1:
            example = pytree.tree_map_only(Tensor, self._one_batch, arguments)
            candidate = trace(function, example_kwargs=example, compiler_args=self._flags())
            if _takes_any_batch(candidate):
                traced, key = candidate, _key(label, arguments, any_batch=True)
            elif _key(label, example) == key:
                traced = candidate
        if traced is None:
            traced = trace(function, example_kwargs=arguments, compiler_args=self._flags())
        self.shapes[key] = Shape(traced, axes)
        if len(self.shapes) > _KEPT:
            del self.shapes[next(iter(self.shapes))]
        packages = {f"shape_{number}": shape.traced.package for number, shape in enumerate(self.shapes.values())}
        Package.combine(packages, share_state=False)  # So that they share their weights.
        return self.shapes[key]

    def _flags(self) -> Flags:
        """A model that was saved on another machine keeps its chip."""
        if not self.shapes:
            return self.flags
        options = next(iter(self.shapes.values())).traced.package.options
        given = shlex.split(self.flags) if isinstance(self.flags, str) else self.flags or ()
        return [*given, f"--target={options.target}", f"--lnc={options.lnc}"]

    def _one_batch(self, tensor: Tensor) -> Tensor:
        return tensor[torch.arange(self.batch_size) % len(tensor)]

    def _token_axes(self, method: str, arguments: Arguments) -> TokenAxes:
        """Compares the start of these tokens with and without padding. Gives `None` if the results differ."""
        if self.model.device.type == "meta":
            return None
        function, width = getattr(self.model, method), self._width(arguments["input_ids"].shape[1])
        length = min(arguments["input_ids"].shape[1], width // 2)
        short = arguments | {name: x[:, :length] for name, x in _by_token(arguments).items()}
        short["attention_mask"] = torch.ones_like(short["attention_mask"])
        try:
            with in_float32(), unrounded(self.model):
                expected, found = (pytree.tree_leaves(function(**x)) for x in (short, self._padded(short, width)))
        except (IndexError, RuntimeError, ValueError):  # The model does not take one of these lengths.
            return None
        token_axes: list[list[int]] = []
        for plain, padded in zip(expected, found, strict=True):
            if not isinstance(plain, Tensor):
                token_axes.append([])
                continue
            axes = [axis for axis, size in enumerate(padded.shape) if (plain.shape[axis], size) == (length, width)]
            if not agree(_trimmed(padded, axes, length), plain):
                return None
            token_axes.append(axes)
        return token_axes


def _takes_any_batch(traced: TracedModule) -> bool:
    """Lets it, unless its rows affect each other or an output, such as a loss, is of all of them."""
    try:
        dynamic_batch(traced)
    except InputError:
        return False
    return None not in runtime_of(traced).batching.axes


def _has_text(arguments: Arguments) -> bool:
    return isinstance(tokens := arguments.get("input_ids"), Tensor) and tokens.ndim == 2


def _by_token(arguments: Arguments) -> dict[str, Tensor]:
    """The inputs that have an item for each token."""
    shape = arguments["input_ids"].shape
    tensors = {name: x for name, x in arguments.items() if isinstance(x, Tensor) and not name.startswith("decoder_")}
    return {name: x for name, x in tensors.items() if x.shape[:2] == shape and x.ndim <= 3}


def _trimmed(value: Any, axes: list[int], length: int) -> Any:
    for axis in axes:
        value = value.narrow(axis, 0, length).contiguous()
    return value


def _key(label: str, arguments: Mapping[str, Any], any_batch: bool = False) -> str:
    """Such as `forward(pixel_values: float32[batch, 3, 224, 224])`."""
    leaves = pytree.tree_flatten_with_path(arguments)[0]
    any_batch = any_batch and len({x.shape[:1] for _, x in leaves if isinstance(x, Tensor)}) == 1

    def spelled(value: Any) -> str:
        if not isinstance(value, Tensor):
            return repr(value)
        sizes = ["batch" if any_batch and not axis else str(size) for axis, size in enumerate(value.shape)]
        return f"{str(value.dtype).removeprefix('torch.')}[{', '.join(sizes)}]"

    named = (f"{path[0].key}{pytree.keystr(path[1:])}: {spelled(leaf)}" for path, leaf in leaves)  # type: ignore[attr-defined]
    return f"{label}({', '.join(named)})"
