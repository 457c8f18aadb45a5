"""Follows the batch through a captured graph, to find an op that makes one sample's result depend on another's.

It reports only what it is sure of. Where it cannot tell what became of the batch, it lets go of that value.
"""

import math
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from ranvier.frontends.torch import Captured, op_name

_ACROSS_AN_AXIS = {
    *("sum", "nansum", "mean", "nanmean", "prod", "var", "std", "var_mean", "std_mean", "logsumexp", "count_nonzero"),
    *("amax", "amin", "aminmax", "max", "min", "argmax", "argmin", "median", "nanmedian", "mode", "kthvalue"),
    *("norm", "linalg_vector_norm", "any", "all", "softmax", "log_softmax", "safe_softmax"),
    *("cumsum", "cumprod", "cummax", "cummin", "logcumsumexp", "diff", "sort", "argsort", "topk", "flip", "roll"),
    *("fft_c2c", "fft_r2c", "fft_c2r"),
}
_RESHAPES = ("view", "unsafe_view", "reshape", "flatten", "unflatten", "view_copy")
_MOVES = ("permute", "transpose", "t")
_ALIGNED = ("expand", "to_copy", "to", "clone", "contiguous", "detach", "alias", "copy", "masked_fill", "dropout")
_PRODUCTS = {"mm": (0, 1), "bmm": (0, 1), "matmul": (0, 1), "addmm": (1, 2), "baddbmm": (1, 2)}
_BATCH_FIRST = ("conv", "pool", "upsample", "embedding", "norm", "pad", "im2col", "col2im", "shuffle", "grid_sampler")


class Place(NamedTuple):
    """Position `i` along `axis` belongs to the sample `i // inner % batch`."""

    axis: int
    inner: int


class _Mixed(Exception):
    pass


def follow(captured: Captured, batch: int) -> tuple[list[Place | None], fx.Node | None]:
    """Where the batch is in each output, and an op that mixes samples on the way to one."""
    places = {node: Place(0, 1) for node in captured.inputs if _shape(node)[:1] == (batch,)}
    mixed: dict[fx.Node, fx.Node] = {}
    for node in captured.module.graph.nodes:
        operands = node.all_input_nodes
        if cause := next((mixed[operand] for operand in operands if operand in mixed), None):
            mixed[node] = cause
        elif node.op == "call_function" and any(operand in places for operand in operands):
            try:
                place, shape = _after(node, places, batch), _shape(node)
                if place and place.axis < len(shape) and shape[place.axis] % (batch * place.inner) == 0:
                    places[node] = place
            except _Mixed:
                # Sorting and counting integers across samples is how a mixture of experts groups its tokens.
                if any(x in places and _example(x).is_floating_point() for x in operands):
                    mixed[node] = node
    causes = (mixed[node] for node in captured.outputs if node in mixed)
    return [places.get(node) for node in captured.outputs], next(causes, None)


def _example(node: Any) -> Any:
    """The first result, if there are several."""
    value = node.meta.get("val") if isinstance(node, fx.Node) else None
    return value[0] if isinstance(value, tuple | list) and value else value


def _shape(node: Any) -> tuple[int, ...]:
    """A size that depends on values counts as 0."""
    value = _example(node)
    return tuple(n if isinstance(n, int) else 0 for n in value.shape) if isinstance(value, Tensor) else ()


def _after(node: fx.Node, places: dict[fx.Node, Place], batch: int) -> Place | None:
    source = next(operand for operand in node.all_input_nodes if operand in places)
    place, before, after = places[source], _shape(source), _shape(node)
    if node.target is operator.getitem:
        return place if len(before) == len(after) and before[place.axis] == after[place.axis] else None
    if not isinstance(node.target, torch._ops.OpOverload) or node.target.namespace != "aten" or 0 in before:
        return None
    name, schema = op_name(node.target).removeprefix("aten::").strip("_"), node.target._schema
    given: dict[str, Any] = {x.name: x.default_value for x in schema.arguments}
    given |= dict(zip(given, node.args, strict=False)) | dict(node.kwargs)

    def mixes(found: Place, shape: Sequence[int]) -> None:
        # With a batch of 1, a longer axis may only seem to hold the batch.
        if batch > 1 or shape[found.axis] == 1:
            raise _Mixed

    if torch.Tag.pointwise in node.target.tags or name in _ALIGNED:
        return _agreed([_aligned(places[x], _shape(x), after) for x in node.all_input_nodes if x in places], batch)
    if name in _PRODUCTS:
        return _product([node.args[index] for index in _PRODUCTS[name]], places, after, batch)
    if name in _RESHAPES:
        return _reshaped(place, before, after, batch)
    if name in _MOVES:
        return place._replace(axis=_order(name, given, len(before)).index(place.axis))
    if "scaled_dot_product" in name:
        for key in node.args[1:3]:
            if isinstance(key, fx.Node) and key in places and places[key].axis == len(_shape(key)) - 2:
                mixes(places[key], _shape(key))
        return place if source is node.args[0] and place.axis < len(after) - 1 else None
    if name in ("linear", "layer_norm", "native_layer_norm", "rms_norm", "fused_rms_norm") and source is node.args[0]:
        if place.axis < len(before) - len(given.get("normalized_shape", [0])):
            return place
        mixes(place, before)
        return None
    if "batch_norm" in name and given.get("training") and place.axis != 1 and batch > 1:
        raise _Mixed
    if "dim" in given or "dims" in given or name in _ACROSS_AN_AXIS:
        dims = given.get("dim", given.get("dims"))
        listed = [dims] if isinstance(dims, int) else list(dims or range(len(before)))
        if not all(isinstance(axis, int) for axis in listed):
            return None
        axes = {axis % max(len(before), len(after)) for axis in listed}
        if len(after) == len(before) + 1 and name in ("unsqueeze", "stack"):
            return place._replace(axis=place.axis + (min(axes) <= place.axis))
        if place.axis in axes:
            if name in _ACROSS_AN_AXIS and source is node.args[0]:
                mixes(place, before)
            return None
        dropped = len(before) - len(after)
        if dropped not in (0, len(axes)) or (name != "cat" and source is not node.args[0]):
            return None
        return place._replace(axis=place.axis - (sum(axis < place.axis for axis in axes) if dropped else 0))
    is_first = place.axis == 0 and before[:1] == after[:1] and len(before) > 1
    return place if is_first and any(part in name for part in _BATCH_FIRST) else None


def _aligned(place: Place, before: Sequence[int], after: Sequence[int]) -> Place | None:
    axis = place.axis + len(after) - len(before)
    return place._replace(axis=axis) if axis >= 0 and after[axis] == before[place.axis] else None


def _agreed(found: Sequence[Place | None], batch: int) -> Place | None:
    """An element that is computed from two samples, as in a matrix of distances, has the batch in two places."""
    places = set(found) - {None}
    if len(places) > 1 and batch > 1:
        raise _Mixed
    return places.pop() if len(places) == 1 else None


def _product(factors: Sequence[Any], places: dict[fx.Node, Place], after: Sequence[int], batch: int) -> Place | None:
    if any(len(_shape(factor)) < 2 for factor in factors):
        return None
    found = []
    for factor, summed in zip(factors, (1, 2), strict=True):
        if factor in places:
            place, shape = places[factor], _shape(factor)
            if place.axis != len(shape) - summed:
                found.append(_aligned(place, shape, after))
            elif batch > 1 or shape[place.axis] == 1:
                raise _Mixed
    return _agreed(found, 2 if all(x and after[x.axis] == 1 for x in found) else batch)


def _reshaped(place: Place, before: Sequence[int], after: Sequence[int], batch: int) -> Place | None:
    stride = place.inner * math.prod(before[place.axis + 1 :])
    if batch == 1:  # Several axes may fit. If the batch was first, it is taken to stay so.
        is_clear = after and place.axis == 0 and (tuple(after[:2]) != (1, 1) or tuple(before[:2]) == (1, 1))
        return Place(0, after[0]) if is_clear else None
    for axis, extent in enumerate(after):
        step = math.prod(after[axis + 1 :])
        if step and stride % step == 0 and step * extent % (stride * batch) == 0:
            return Place(axis, stride // step)
    return None


def _order(name: str, given: dict[str, Any], rank: int) -> list[int]:
    if name == "permute":
        return [axis % rank for axis in given["dims"]]
    order, first, second = list(range(rank)), given.get("dim0", 0), given.get("dim1", -1)
    order[first], order[second] = order[second], order[first]
    return order
