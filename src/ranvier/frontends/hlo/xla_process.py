"""The program that `xla.py` starts. It imports nothing of Ranvier, so that it starts quickly."""

import importlib
import resource
import sys
from multiprocessing.connection import Connection

_BASE_MEMORY = 4 << 30
_MEMORY_PER_BYTE = 64


def _parse(dialect: str, data: bytes) -> bytes:
    """Caps memory first, since a short text can declare a huge constant."""
    _, hard = resource.getrlimit(resource.RLIMIT_DATA)
    wanted = _BASE_MEMORY + _MEMORY_PER_BYTE * len(data)
    resource.setrlimit(resource.RLIMIT_DATA, (wanted if hard == resource.RLIM_INFINITY else min(wanted, hard), hard))
    core = importlib.import_module("jaxlib._jax")
    if dialect == "hlo":
        # Between jaxlib 0.10.0 and 0.10.2, HLO moved to a module of its own.
        hlo = core if hasattr(core, "hlo_module_from_text") else importlib.import_module("jaxlib._hlo")
        return bytes(hlo.hlo_module_from_text(data.decode()).as_serialized_hlo_module_proto())
    return bytes(core.mlir.mlir_module_to_xla_computation(data).as_serialized_hlo_module_proto())


def _serve(connection: Connection) -> None:
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    while True:
        request = connection.recv()
        try:
            connection.send(_parse(*request))
        except (ImportError, AttributeError) as error:
            connection.send(ImportError(str(error)))
        except MemoryError:
            connection.send("it declares a constant that is too large to hold")
        except (RuntimeError, ValueError) as error:
            connection.send(str(error))


if __name__ == "__main__":
    _serve(Connection(int(sys.argv[1])))
