"""The adapter that needs no framework: it loads NEFFs through the Neuron runtime, and queues their launches."""

import threading
import time
import weakref
from collections import defaultdict, deque
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from ctypes import byref, c_bool, c_int, c_uint64, c_void_p
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from . import libnrt, machine, toolchain
from .base import Adapter, Array, Buffer, DeviceError, Launch, Neff
from .binding import Binding, bind
from .libnrt import Runtime, Status, check

# The runtime reports that a launch made a NaN. That is a value like any other, as it is on a CPU.
_FINISHED = (Status.SUCCESS, Status.EXEC_COMPLETED_WITH_NUM_ERR)
_BUSY_WAIT_SECONDS = 0.002
_POLL_SECONDS = 0.0001


class _Failure(NamedTuple):
    launch: str
    status: int

    def error(self) -> DeviceError:
        return libnrt.failure(self.status, f"run {self.launch}")


class _Memory:
    """One core's tensors that are no longer in use. Each run asks for the sizes that the last one did."""

    def __init__(self, runtime: Runtime) -> None:
        self.runtime = runtime
        self.spare: defaultdict[int, list[c_void_p]] = defaultdict(list)

    def release(self) -> None:
        for handles in list(self.spare.values()) if self.runtime.is_usable else ():
            with suppress(IndexError):  # Another core's thread may be emptying this list too.
                while True:
                    self.runtime.library.nrt_tensor_free(byref(handles.pop()))

    __del__ = release


_memories: weakref.WeakSet[_Memory] = weakref.WeakSet()


@dataclass(eq=False, slots=True)
class _Tensor:
    handle: c_void_p
    size: int
    memory: _Memory
    failure: _Failure | None = None
    """The launch whose failure left it without a right value."""

    def __del__(self) -> None:
        self.memory.spare[self.size].append(self.handle)


@dataclass(eq=False)
class _Loaded:
    runtime: Runtime
    handle: c_void_p
    binding: Binding = field(init=False)

    def __del__(self) -> None:
        if self.runtime.is_usable:
            self.runtime.library.nrt_unload(self.handle)


@dataclass(eq=False)
class _Request:
    """A launch, with all that the device may use until it has run."""

    name: str
    model: _Loaded
    arguments: Sequence[_Tensor]
    results: Sequence[_Tensor]
    thread: int = field(default_factory=threading.get_ident)
    inputs: c_void_p = field(default_factory=c_void_p)
    outputs: c_void_p = field(default_factory=c_void_p)
    status: c_int = field(default_factory=lambda: c_int(Status.FAILURE))
    sequence: c_uint64 = field(default_factory=c_uint64)

    def __del__(self) -> None:
        for tensors in (self.inputs, self.outputs) if self.model.runtime.is_usable else ():
            if tensors:
                self.model.runtime.library.nrt_destroy_tensor_set(byref(tensors))


class Neuron(Adapter):
    """`build` makes the NEFF of a launch that has none yet."""

    def __init__(self, core: int | None = None, build: Callable[[Launch], Neff] = toolchain.build) -> None:
        super().__init__(core)
        self._queue: deque[_Request] = deque()
        self._failures: dict[int, _Failure] = {}
        """Each thread's first failure that it has not yet been told of."""
        self._runtime = libnrt.started()
        self._nrt = self._runtime.library
        self._index = core or 0
        if not 0 <= self._index < self._runtime.cores:
            problem = f"there is no core {core}: this process has {self._runtime.cores}, counted from 0"
            raise DeviceError("no-such-core", f"{problem}. {machine.CORES_VARIABLE} says which it may use.")
        self._build = build
        self._memory = _Memory(self._runtime)
        _memories.add(self._memory)
        self._models: weakref.WeakKeyDictionary[Launch, _Loaded] = weakref.WeakKeyDictionary()

    def __del__(self) -> None:
        with suppress(DeviceError):
            if self._queue:
                self._drain()

    def core_count(self) -> int:
        return self._runtime.cores

    def put(self, array: Array) -> Buffer:
        array = np.ascontiguousarray(array)
        tensor = self._allocate(array.nbytes)
        check(self._nrt.nrt_tensor_write(tensor.handle, array.ctypes.data, 0, array.nbytes), "write a tensor")
        return tensor

    def get(self, buffer: Buffer) -> Array:
        self.wait()  # The runtime's own copies do not wait for queued launches.
        if buffer.failure:
            raise buffer.failure.error()
        array = np.empty(buffer.size, np.uint8)
        check(self._nrt.nrt_tensor_read(buffer.handle, array.ctypes.data, 0, buffer.size), "read a tensor")
        return array

    def copy(self, buffer: Buffer) -> Buffer:
        self.wait()
        tensor = self._allocate(buffer.size)
        tensor.failure = buffer.failure
        check(self._nrt.nrt_tensor_copy(buffer.handle, 0, tensor.handle, 0, buffer.size), "copy a tensor")
        return tensor

    def launch(self, launch: Launch, buffers: Sequence[Buffer]) -> Sequence[Buffer]:
        self._runtime.require_usable()
        self._retire_finished()
        self._report_failure()
        if launch not in self._models:
            self._models[launch] = self._load(launch)
        model = self._models[launch]
        binding = model.binding
        results = [
            self._allocate(binding.results[place][1]) if argument is None else buffers[argument]
            for place, argument in enumerate(launch.in_place)
        ]
        request = _Request(launch.name, model, list(buffers), results)
        self._fill(request.inputs, {name: buffers[place] for name, place in binding.inputs.items()})
        aliased = {name: buffers[place] for name, place in binding.aliases.items()}
        self._fill(request.outputs, aliased | {name: results[place] for place, (name, _) in binding.results.items()})
        self._submit(request)
        return results

    def wait(self) -> None:
        self._drain()
        self._report_failure()

    def _drain(self) -> None:
        self._runtime.require_usable()
        if self._queue:
            self._poll(lambda: self._has_run(self._queue[-1]))
        while self._queue:
            self._retire(self._queue.popleft())

    def _report_failure(self) -> None:
        if failure := self._failures.pop(threading.get_ident(), None):
            raise failure.error()

    def _submit(self, request: _Request) -> None:
        operands = request.model.handle, request.inputs, request.outputs
        if not self._runtime.has_queue:
            request.status.value = self._nrt.nrt_execute(*operands)
            self._retire(request)
            return

        def is_accepted() -> bool:
            status = self._nrt.nrta_execute_schedule(*operands, 0, byref(request.status), byref(request.sequence))
            if status == Status.SUCCESS:
                self._queue.append(request)
            elif status == Status.QUEUE_FULL:
                self._retire_finished()
            else:
                self.wait()  # An earlier launch's failure is the likelier cause.
                raise libnrt.failure(status, f"queue {request.name}")
            return bool(status == Status.SUCCESS)

        self._poll(is_accepted)

    def _retire_finished(self) -> None:
        while self._queue and self._has_run(self._queue[0]):
            self._retire(self._queue.popleft())

    def _retire(self, request: _Request) -> None:
        """A failure passes to all that is computed from the launch's results, state included."""
        failure = next((tensor.failure for tensor in request.arguments if tensor.failure), None)
        if failure is None and request.status.value not in _FINISHED:
            failure = _Failure(request.name, request.status.value)
        if failure:
            self._failures.setdefault(request.thread, failure)
            for tensor in request.results:
                tensor.failure = failure

    def _has_run(self, request: _Request) -> bool:
        finished = c_bool()
        check(self._nrt.nrta_is_completed(request.sequence, byref(finished)), f"wait for {request.name}")
        return finished.value

    @staticmethod
    def _poll(is_done: Callable[[], bool]) -> None:
        """Sleeping would add more to a short launch than the launch takes, so it begins only after a while."""
        start = time.monotonic()
        while not is_done():
            if time.monotonic() - start > _BUSY_WAIT_SECONDS:
                time.sleep(_POLL_SECONDS)

    def _fill(self, tensor_set: c_void_p, tensors: Mapping[str, _Tensor]) -> None:
        check(self._nrt.nrt_allocate_tensor_set(byref(tensor_set)), "make a tensor set")
        for name, tensor in tensors.items():
            check(self._nrt.nrt_add_tensor_to_tensor_set(tensor_set, name.encode(), tensor.handle), "bind a tensor")

    def _allocate(self, size: int) -> _Tensor:
        self._runtime.require_usable()
        with suppress(IndexError):
            return _Tensor(self._memory.spare[size].pop(), size, self._memory)
        handle = c_void_p()
        self._with_room(
            lambda: self._nrt.nrt_tensor_allocate(libnrt.ON_DEVICE, self._index, size, b"ranvier", byref(handle)),
            f"allocate {size:,} bytes",
        )
        return _Tensor(handle, size, self._memory)

    def _with_room(self, attempt: Callable[[], int], action: str) -> None:
        """If memory is short, tries again without what queued launches hold and what is kept for reuse."""
        status = attempt()
        if status == Status.RESOURCE:
            self._drain()
            for memory in list(_memories):  # Two logical cores may share one memory.
                memory.release()
            status = attempt()
        check(status, action)

    def _load(self, launch: Launch) -> _Loaded:
        machine.require_chip(launch.target)
        libnrt.require_lnc(launch.lnc)
        self.wait()  # Other ranks may need this one's queued collectives, and building takes long.
        neff = launch.neff or self._build(launch)
        data, handle = np.ascontiguousarray(neff.data), c_void_p()
        where = data.ctypes.data, data.nbytes, self._index, -1
        built = ", ".join(f"{tool} {version}" for tool, version in neff.toolchain.items())
        action = f"load {launch.name} (built by {built})"
        if neff.binding["collectives"]:
            rank, count = machine.rank_and_count()
            action += f" as rank {rank} of {count}, which needs aws-neuronx-collectives and every other rank"
            self._with_room(lambda: self._nrt.nrt_load_collectives(*where, rank, count, byref(handle)), action)
        else:
            self._with_room(lambda: self._nrt.nrt_load(*where, byref(handle)), action)
        model = _Loaded(self._runtime, handle)
        model.binding = bind(launch, neff, *self._runtime.tensor_sizes(handle))
        return model
