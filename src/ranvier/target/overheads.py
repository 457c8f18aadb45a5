"""The time of what crosses a core's border: launches, collectives between ranks, and copies to and from the host."""

from math import log2

import numpy as np

from ranvier.target.chips import Target

ByRanks = tuple[tuple[int, float], ...]


def collective_ns(op: str, nbytes: int, ranks: int, target: Target, *, in_sbuf: bool = False) -> float:
    """`nbytes` is the larger of a rank's input and result. An all-reduce has two phases, and the others one."""
    costs = target.costs
    fixed = costs.permute_ns if op.startswith("collective_permute") else _between(costs.collective_ns, ranks)
    if in_sbuf:
        fixed += ranks * costs.collective_in_sbuf_ns
    moved = 0 if ranks == 1 else nbytes if op == "all_reduce" else nbytes / 2
    return fixed + moved / _between(costs.all_reduce_bytes_per_ns, ranks)


def launch_ns(cores: int, target: Target) -> float:
    return target.launch_ns + (target.costs.second_core_ns if cores > 1 else 0.0)


def ranks_barrier_ns(ranks: int, target: Target) -> float:
    """What a launch pays for holding collectives, however many, between `ranks` ranks."""
    return _between(target.costs.ranks_barrier_ns, ranks) if ranks > 1 else 0.0


def to_device_ns(nbytes: int, target: Target) -> float:
    return target.costs.host_copy_ns + nbytes / target.costs.to_device_bytes_per_ns


def to_host_ns(nbytes: int, target: Target) -> float:
    return target.costs.host_copy_ns + nbytes / target.costs.to_host_bytes_per_ns


def _between(measured: ByRanks, ranks: int) -> float:
    """Interpolates by the logarithm of the ranks. Beyond what was measured, the nearest figure holds."""
    return float(np.interp(log2(ranks), [log2(count) for count, _ in measured], [value for _, value in measured]))
