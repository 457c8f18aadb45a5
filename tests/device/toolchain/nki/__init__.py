"""Stands in for the vendor's `nki` in the toolchain's process. The language is the simulator's."""

import sys

from ranvier.sim.nki import collectives, isa, jit, language

__all__ = ["collectives", "isa", "jit", "language"]

sys.modules.update({"nki.isa": isa, "nki.language": language, "nki.collectives": collectives})
