"""Stands in for the vendor's `nki` in the toolchain's process. The language is the simulator's.

With INTERNALS_MOVED set, `nki.compiler` cannot be imported, as may happen in any release.
"""

import inspect
import os
import sys

from nki.compiler import driver, ncc_driver
from ranvier.sim.kernel import Kernel
from ranvier.sim.nki import collectives, isa, language
from ranvier.sim.tracer import is_tracing

sys.modules.update({"nki.isa": isa, "nki.language": language, "nki.collectives": collectives})
if os.environ.get("INTERNALS_MOVED"):
    sys.modules["nki.compiler.driver"] = sys.modules["nki.compiler.ncc_driver"] = None
_ARTIFACTS = os.environ.get("NKI_ARTIFACTS_DIR")


class jit(Kernel):
    def __getitem__(self, lnc):
        return jit(self.func, lnc)

    def __call__(self, *arrays):
        if is_tracing():
            return self.func(*arrays)
        os.makedirs(_ARTIFACTS, exist_ok=True)
        target, neff = os.environ["NEURON_PLATFORM_TARGET_OVERRIDE"], os.path.join(_ARTIFACTS, "kernel.neff")
        options = ncc_driver.CompileOptions(target, self.lnc, _ARTIFACTS, neff).disable_backend_optimizations()
        inputs = inspect.signature(self.func).bind(*arrays).arguments
        lowered = driver.compile_to_bir(self, frontend=None, inputs=inputs, compile_opts=options)
        ncc_driver.compile_bir_to_neff(options, lowered, [], [], [])
        raise ImportError("libnrt.so.1: cannot open shared object file")
