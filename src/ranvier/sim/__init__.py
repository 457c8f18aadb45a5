"""A simulator of NKI 0.6 and 0.7 for NeuronCore-v2 and v3. It knows nothing of the compiler."""

from ranvier.sim.arguments import Spec
from ranvier.sim.faults import KernelError, KernelWarning
from ranvier.sim.imports import load_module, simulating
from ranvier.sim.kernel import trace_kernel
from ranvier.sim.settings import configured
from ranvier.sim.trace import Trace

__all__ = ["KernelError", "KernelWarning", "Spec", "Trace", "configured", "load_module", "simulating", "trace_kernel"]
