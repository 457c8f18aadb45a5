"""What crosses between the host and the device in one run. Weights and state stay on the device."""

from collections.abc import Sequence
from math import prod
from typing import NamedTuple

from ranvier.base.ports import Encoding, Port
from ranvier.runtime import program
from ranvier.target import Target, overheads

_NARROWED_BYTES = 4


class HostTraffic(NamedTuple):
    input_bytes: int
    output_bytes: int
    time_ns: float
    """Of one copy after another, and of waiting for the device. None of it overlaps the device's work."""


def host_traffic(inputs: Sequence[Port], outputs: Sequence[Port], code: program.Program, target: Target) -> HostTraffic:
    sent = [nbytes for nbytes in map(_device_bytes, inputs) if nbytes]
    fetched = [nbytes for nbytes in map(_device_bytes, outputs) if nbytes]
    time_ns = sum(overheads.to_device_ns(nbytes, target) for nbytes in sent)
    time_ns += sum(overheads.to_host_ns(nbytes, target) for nbytes in fetched)
    reads = _predicate_reads(code.steps)
    time_ns += reads * overheads.to_host_ns(1, target) + (1 + reads) * target.costs.host_wait_ns
    return HostTraffic(sum(sent), sum(fetched), time_ns)


def _device_bytes(port: Port) -> int:
    return prod(port.shape) * (_NARROWED_BYTES if port.encoding is Encoding.NARROWED else port.dtype.bytes)


def _predicate_reads(steps: Sequence[program.Step]) -> int:
    """Counted as the launches are: a while loop makes one trip, and a conditional takes its dearer branch."""
    reads = 0
    for step in steps:
        match step:
            case program.Repeat():
                reads += step.count * _predicate_reads(step.body)
            case program.While():
                reads += 2 + 2 * _predicate_reads(step.condition) + _predicate_reads(step.body)
            case program.If():
                reads += 1 + max(_predicate_reads(step.then), _predicate_reads(step.otherwise))
    return reads
