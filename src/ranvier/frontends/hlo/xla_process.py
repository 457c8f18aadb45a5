"""The program that `xla.py` starts. It imports nothing of Ranvier, so that it starts quickly."""

import resource
import sys
from multiprocessing.connection import Connection

from jaxlib import _hlo, _jax  # type: ignore[attr-defined]

_BASE_MEMORY = 4 << 30
_MEMORY_PER_BYTE = 64


def _parse(dialect: str, data: bytes) -> bytes:
    """Caps memory first, since a short text can declare a huge constant."""
    _, hard = resource.getrlimit(resource.RLIMIT_DATA)
    wanted = _BASE_MEMORY + _MEMORY_PER_BYTE * len(data)
    resource.setrlimit(resource.RLIMIT_DATA, (wanted if hard == resource.RLIM_INFINITY else min(wanted, hard), hard))
    if dialect == "hlo":
        return bytes(_hlo.hlo_module_from_text(data.decode()).as_serialized_hlo_module_proto())
    return bytes(_jax.mlir.mlir_module_to_xla_computation(data).as_serialized_hlo_module_proto())


def _serve(connection: Connection) -> None:
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    while True:
        request = connection.recv()
        try:
            connection.send(_parse(*request))
        except MemoryError:
            connection.send("it declares a constant that is too large to hold")
        except (RuntimeError, ValueError) as error:
            connection.send(str(error))


if __name__ == "__main__":
    _serve(Connection(int(sys.argv[1])))
