"""The custom calls that torch_xla, torch_neuronx and JAX emit."""

from collections.abc import Callable
from functools import partial

from ranvier.frontends.hlo.rules.registry import CUSTOM_CALLS, Instruction, custom_call, rule
from ranvier.frontends.hlo.values import Value
from ranvier.graph import build as b
from ranvier.graph import library
from ranvier.graph.ir import Node
from ranvier.graph.library.common import widened
from ranvier.graph.library.resize import Mode
from ranvier.graph.ops import Fn


@rule("custom-call", "CustomCall", "The targets in the next table")
def _custom_call(instruction: Instruction) -> Value:
    return CUSTOM_CALLS[instruction.proto.custom_call_target].lower(instruction)


def _floats(instruction: Instruction, count: int) -> list[Node]:
    arrays = instruction.arrays(count)
    b.require(all(x.dtype.is_float for x in arrays), f"{instruction.proto.custom_call_target} takes floats", *arrays)
    return arrays


def _config(instruction: Instruction) -> str:
    return str(instruction.proto.backend_config.decode().strip('" '))


def _axis(instruction: Instruction, x: Node) -> int:
    return range(x.rank)[int(_config(instruction))]


def _activation(fn: Fn, instruction: Instruction) -> Value:
    return b.apply(fn, *_floats(instruction, 1))


for _target, _fn, _note in (
    ("AwsNeuronErf", Fn.ERF, "The error function"),
    ("AwsNeuronGelu", Fn.GELU, "GELU"),
    ("AwsNeuronGeluApprxTanh", Fn.GELU_TANH, "GELU, by its tanh approximation"),
    ("AwsNeuronGeluBackward", Fn.GELU_GRADIENT, "The derivative of GELU at its one operand"),
    ("AwsNeuronSilu", Fn.SILU, "SiLU"),
):
    custom_call(_target, _note)(partial(_activation, _fn))


@custom_call("AwsNeuronSiluBackward", "The derivative of SiLU at its one operand")
def _silu_backward(instruction: Instruction) -> Value:
    (x,) = _floats(instruction, 1)
    wide = widened(x)
    gate = b.apply(Fn.SIGMOID, wide)
    return b.convert(b.multiply(gate, b.add(1, b.multiply(wide, b.subtract(1, gate)))), x.dtype)


@custom_call("AwsNeuronSoftmax", "Softmax over the axis in `backend_config`")
def _softmax(instruction: Instruction) -> Value:
    (x,) = _floats(instruction, 1)
    return b.softmax(x, _axis(instruction, x))


@custom_call("AwsNeuronSoftmaxBackward", "Softmax's gradient, from (gradient, output)")
def _softmax_backward(instruction: Instruction) -> Value:
    gradient, output = map(widened, _floats(instruction, 2))
    expected = b.reduce(Fn.ADD, b.multiply(gradient, output), [_axis(instruction, output)], keep_axes=True)
    return b.convert(b.multiply(output, b.subtract(gradient, expected)), instruction.result.dtype)


@custom_call("AwsNeuronRmsNorm", "RMS norm of (input, weight, epsilon) over the axis in `backend_config`")
def _rms_norm(instruction: Instruction) -> Value:
    x, scale, epsilon = _floats(instruction, 3)
    return b.convert(
        library.rms_norm(x, scale, b.reshape(epsilon, ()), _axis(instruction, x)), instruction.result.dtype
    )


@custom_call("RanvierKernel", "An NKI kernel that is called under `ranvier.jax.jit`, in the same process")
def _kernel(instruction: Instruction) -> Value:
    from ranvier.frontends import nki  # Only such a model needs the simulator to be read.

    results: list[Value] = [*b.custom(nki.known(_config(instruction)), instruction.arrays())]
    return results if isinstance(instruction.type, list) else results[0]


def _arg_extreme(fn: Fn, instruction: Instruction) -> Value:
    x, (shape, dtype) = instruction.operand, instruction.result
    return b.reshape(b.convert(library.arg_extreme(fn, x, _axis(instruction, x))[1], dtype), shape)


custom_call("AwsNeuronArgMax", "The first position of the maximum")(partial(_arg_extreme, Fn.MAXIMUM))
custom_call("AwsNeuronArgMin", "The first position of the minimum")(partial(_arg_extreme, Fn.MINIMUM))


@custom_call("AwsNeuronTopK TopK", "The largest values along the last axis, sorted, and their positions")
def _top_k(instruction: Instruction) -> Value:
    x, (shape, dtype) = instruction.operand, instruction.element(1)
    values, positions = library.top_k(x, shape[-1], x.rank - 1)
    return [values, b.convert(positions, dtype)]


@custom_call(
    "Sharding AwsNeuronLNCShardingConstraint AwsNeuronTransferWithStaticRing NeuronBoundaryMarker-Start "
    "NeuronBoundaryMarker-End AwsNeuronModuleMarkerStart-Forward AwsNeuronModuleMarkerStart-Backward "
    "AwsNeuronModuleMarkerEnd-Forward AwsNeuronModuleMarkerEnd-Backward",
    "A hint: its operands pass through",
)
def _hint(instruction: Instruction) -> Value:
    operands = instruction.operands
    is_whole = len(operands) == 1 and isinstance(operands[0], list) == isinstance(instruction.type, list)
    return operands[0] if is_whole else operands


_MODES: dict[str, Mode] = {"00": "floor", "01": "half_pixel", "10": "align_corners"}
"""`backend_config` is two flags: align_corners and half_pixel_centers."""


def _resize(along: Callable[..., Node], instruction: Instruction) -> Value:
    x, (shape, dtype) = instruction.operand, instruction.result
    fits = x.rank == len(shape) == 4 and (x.size > 0 or 0 in shape)
    b.require(fits and (x.dtype.is_float or along is library.resize_nearest), "a resize takes NHWC images", x)
    for axis in (1, 2):
        x = along(x, axis, shape[axis], mode=_MODES[_config(instruction)])
    return b.convert(x, dtype)


for _target, _along, _note in (
    ("ResizeNearest", library.resize_nearest, "Nearest-neighbour resampling of NHWC images"),
    ("ResizeNearestGrad", library.resize_nearest_gradient, "The gradient of `ResizeNearest`"),
    ("ResizeBilinear", library.resize_linear, "Bilinear resampling of NHWC images"),
    ("ResizeBilinearGrad", library.resize_linear_gradient, "The gradient of `ResizeBilinear`"),
):
    custom_call(_target, _note)(partial(_resize, _along))
