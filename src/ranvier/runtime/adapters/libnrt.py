"""The Neuron runtime's C interface, as `nrt.h`, `nrt_experimental.h` and the reference for `nrt_async.h` give it."""

import atexit
import ctypes
import os
import threading
from ctypes import POINTER, byref, c_bool, c_char, c_char_p, c_int, c_int32, c_size_t, c_uint32, c_uint64, c_void_p
from enum import IntEnum
from typing import Any

from . import machine
from .base import DeviceError

LIBRARY_PATHS = ("libnrt.so.1", "libnrt.so", "/opt/aws/neuron/lib/libnrt.so")
ON_DEVICE = 0
_INPUT, _OUTPUT = 0, 1
_NO_FRAMEWORK = 1


class Status(IntEnum):
    SUCCESS = 0
    FAILURE = 1
    INVALID = 2
    INVALID_HANDLE = 3
    RESOURCE = 4
    TIMEOUT = 5
    HW_ERROR = 6
    QUEUE_FULL = 7
    LOAD_NOT_ENOUGH_NC = 9
    UNSUPPORTED_NEFF_VERSION = 10
    UNINITIALIZED = 13
    CLOSED = 14
    EXEC_UNIT_UNRECOVERABLE = 101
    EXEC_BAD_INPUT = 1002
    EXEC_COMPLETED_WITH_NUM_ERR = 1003
    EXEC_COMPLETED_WITH_ERR = 1004
    EXEC_NC_BUSY = 1005
    EXEC_OOB = 1006
    EXEC_HW_ERR_COLLECTIVES = 1200


class TensorInfo(ctypes.Structure):
    _fields_ = (
        ("name", c_char * 256),
        ("usage", c_int),
        ("size", c_size_t),
        ("dtype", c_int),
        ("shape", POINTER(c_uint32)),
        ("ndim", c_uint32),
    )


class TensorInfoArray(ctypes.Structure):
    _fields_ = (("count", c_uint64), ("tensors", TensorInfo * 0))


_RESULT = POINTER(c_void_p)
_FUNCTIONS: dict[str, tuple[Any, ...]] = {
    "nrt_init": (c_int, c_int, c_char_p, c_char_p),
    "nrt_close": (None,),
    "nrt_get_visible_vnc_count": (c_int, POINTER(c_uint32)),
    "nrt_load": (c_int, c_void_p, c_size_t, c_int32, c_int32, _RESULT),
    "nrt_load_collectives": (c_int, c_void_p, c_size_t, c_int32, c_int32, c_uint32, c_uint32, _RESULT),
    "nrt_unload": (c_int, c_void_p),
    "nrt_get_model_tensor_info": (c_int, c_void_p, POINTER(POINTER(TensorInfoArray))),
    "nrt_free_model_tensor_info": (c_int, POINTER(TensorInfoArray)),
    "nrt_tensor_allocate": (c_int, c_int, c_int, c_size_t, c_char_p, _RESULT),
    "nrt_tensor_free": (None, _RESULT),
    "nrt_tensor_write": (c_int, c_void_p, c_void_p, c_size_t, c_size_t),
    "nrt_tensor_read": (c_int, c_void_p, c_void_p, c_size_t, c_size_t),
    "nrt_tensor_copy": (c_int, c_void_p, c_size_t, c_void_p, c_size_t, c_size_t),
    "nrt_allocate_tensor_set": (c_int, _RESULT),
    "nrt_add_tensor_to_tensor_set": (c_int, c_void_p, c_char_p, c_void_p),
    "nrt_destroy_tensor_set": (None, _RESULT),
    "nrt_execute": (c_int, c_void_p, c_void_p, c_void_p),
}
_QUEUE_FUNCTIONS: dict[str, tuple[Any, ...]] = {
    "nrta_execute_schedule": (c_int, c_void_p, c_void_p, c_void_p, c_int, POINTER(c_int), POINTER(c_uint64)),
    "nrta_is_completed": (c_int, c_uint64, POINTER(c_bool)),
}
"""Each function's result, and then its parameters."""

_INSTALL = "Install aws-neuronx-runtime-lib from the Neuron SDK's package repository, or choose the device sim."
_CAUSES = {
    Status.RESOURCE: ("device-memory", "The core's memory is full. Use a smaller batch, or put models on other cores."),
    Status.UNSUPPORTED_NEFF_VERSION: (
        "wrong-toolchain",
        "The runtime is older than the toolchain that built this model. Upgrade aws-neuronx-runtime-lib, or run "
        "`ranvier build` again with the toolchain of this runtime's release.",
    ),
    Status.TIMEOUT: ("device-failure", "NEURON_RT_EXEC_TIMEOUT sets the limit. Another rank may have stopped."),
    Status.EXEC_UNIT_UNRECOVERABLE: ("device-failure", "The core cannot be used again until the process restarts."),
}


def failure(status: int, action: str) -> DeviceError:
    name = f"NRT_{Status(status).name}" if status in set(Status) else "an error"
    advice = "Its own log, on standard error, may say more."
    code, advice = _CAUSES[Status(status)] if status in _CAUSES else ("device-failure", advice)
    return DeviceError(code, f"the Neuron runtime gave {name} ({status}) when asked to {action}. {advice}")


def check(status: int, action: str) -> None:
    if status != Status.SUCCESS:
        raise failure(status, action)


def _open_library() -> ctypes.CDLL:
    problems = []
    for path in LIBRARY_PATHS:
        try:
            return ctypes.CDLL(path)
        except OSError as error:
            problems.append(str(error))
    raise DeviceError("no-device", f"the Neuron runtime cannot be loaded ({problems[-1]}). {_INSTALL}")


def is_installed() -> bool:
    try:
        _open_library()
    except DeviceError:
        return False
    return True


class Runtime:
    """The library, started. A process can start it once, and for one size of logical core."""

    def __init__(self) -> None:
        self.library = library = _open_library()
        if missing := [name for name in _FUNCTIONS if not hasattr(library, name)]:
            raise DeviceError("no-device", f"this Neuron runtime is too old: it has no {missing[0]}. {_INSTALL}")
        # An earlier form of the queue reported to an error tracker, where the present one takes a status.
        self.has_queue = hasattr(library, "nrta_execute_schedule") and not hasattr(library, "nrta_error_tracker_create")
        for name, (result, *parameters) in (_FUNCTIONS | (_QUEUE_FUNCTIONS if self.has_queue else {})).items():
            function = getattr(library, name)
            function.restype, function.argtypes = result, parameters
        self.lnc = machine.number_in(machine.LNC_VARIABLE, 0)
        self._owner: int | None = os.getpid()
        self._start()
        count = c_uint32()
        check(library.nrt_get_visible_vnc_count(byref(count)), "count its cores")
        self.cores = count.value

    def _start(self) -> None:
        os.environ.update(machine.rank_settings())
        status = self.library.nrt_init(_NO_FRAMEWORK, b"", b"")
        if status == Status.SUCCESS:
            atexit.register(self._close)
        elif not self._is_running():
            raise DeviceError(
                "no-device",
                f"the Neuron runtime did not start (status {status}). `neuron-ls` shows whether the driver works, and "
                f"which processes hold cores. A process claims all the cores unless {machine.CORES_VARIABLE} names "
                "some.",
            )

    def _is_running(self) -> bool:
        """One of the vendor's frameworks may have started it in this process."""
        tensor = c_void_p()
        if self.library.nrt_tensor_allocate(ON_DEVICE, 0, 1, b"probe", byref(tensor)) != Status.SUCCESS:
            return False
        self.library.nrt_tensor_free(byref(tensor))
        return True

    def _close(self) -> None:
        if self.is_usable:
            self._owner = None
            self.library.nrt_close()

    @property
    def is_usable(self) -> bool:
        """False once the process is exiting, and in a forked child, which must leave its parent's tensors alone."""
        return self._owner == os.getpid()

    def require_usable(self) -> None:
        if not self.is_usable:
            raise DeviceError(
                "no-device",
                "this process was forked after its parent had claimed the cores. Start workers with spawn, or fork "
                f"before the first run, and give each its own {machine.CORES_VARIABLE}.",
            )

    def tensor_sizes(self, model: c_void_p) -> tuple[dict[str, int], dict[str, int]]:
        """The bytes of each input of a loaded NEFF, and of each output, by name."""
        found = POINTER(TensorInfoArray)()
        check(self.library.nrt_get_model_tensor_info(model, byref(found)), "describe a NEFF")
        tensors = (TensorInfo * found.contents.count).from_address(ctypes.addressof(found.contents.tensors))
        inputs, outputs = ({x.name.decode(): x.size for x in tensors if x.usage == use} for use in (_INPUT, _OUTPUT))
        self.library.nrt_free_model_tensor_info(found)
        return inputs, outputs


_started: Runtime | None = None
_starting = threading.Lock()
os.register_at_fork(before=_starting.acquire, after_in_parent=_starting.release, after_in_child=_starting.release)


def started() -> Runtime:
    global _started
    with _starting:
        if _started is None:
            _started = Runtime()
    _started.require_usable()
    return _started


def require_lnc(lnc: int) -> None:
    if _started and _started.lnc not in (0, lnc):
        raise DeviceError(
            "wrong-chip",
            f"this model was compiled with --lnc {lnc}, but the runtime started with {_started.lnc} for an earlier "
            "one, and cannot change. Compile all the models of one process with the same --lnc.",
        )
