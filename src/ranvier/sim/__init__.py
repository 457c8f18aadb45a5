"""A simulator of NKI 0.6.0 for NeuronCore-v2 and v3. It knows nothing of the compiler."""

from ranvier.sim.arguments import Spec
from ranvier.sim.faults import KernelError, KernelWarning
from ranvier.sim.kernel import trace_kernel
from ranvier.sim.settings import simulating
from ranvier.sim.trace import Trace

__all__ = ["KernelError", "KernelWarning", "Spec", "Trace", "simulating", "trace_kernel"]
