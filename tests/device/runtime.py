"""Stands in for `libnrt.so`, behind C function pointers whose prototypes are written from the vendor's headers.

It refuses what the vendor's documents say that the runtime refuses, and takes the worst reading of the rest: new memory
holds rubbish, a queued launch runs only after much asking, and copies never wait for launches.
"""

import contextlib
import ctypes
import itertools
import os
import pickle
import struct
import tempfile
import traceback
from collections import Counter, defaultdict, deque
from ctypes import CFUNCTYPE, c_char_p, c_int, c_size_t, c_uint32, c_uint64, c_void_p
from pathlib import Path
from types import SimpleNamespace

import numpy as np

from ranvier import sim
from ranvier.runtime.adapters import dtype_named

FAILURE, INVALID, RESOURCE, QUEUE_FULL, UNINITIALIZED, MADE_A_NAN = 1, 2, 4, 7, 13, 1003
POINTER = c_void_p
PROTOTYPES = {
    "nrt_init": (c_int, c_char_p, c_char_p),
    "nrt_close": (),
    "nrt_get_visible_vnc_count": (POINTER,),
    "nrt_load": (POINTER, c_size_t, c_int, c_int, POINTER),
    "nrt_load_collectives": (POINTER, c_size_t, c_int, c_int, c_uint32, c_uint32, POINTER),
    "nrt_unload": (POINTER,),
    "nrt_get_model_tensor_info": (POINTER, POINTER),
    "nrt_free_model_tensor_info": (POINTER,),
    "nrt_tensor_allocate": (c_int, c_int, c_size_t, c_char_p, POINTER),
    "nrt_tensor_free": (POINTER,),
    "nrt_tensor_write": (POINTER, POINTER, c_size_t, c_size_t),
    "nrt_tensor_read": (POINTER, POINTER, c_size_t, c_size_t),
    "nrt_tensor_copy": (POINTER, c_size_t, POINTER, c_size_t, c_size_t),
    "nrt_allocate_tensor_set": (POINTER,),
    "nrt_add_tensor_to_tensor_set": (POINTER, c_char_p, POINTER),
    "nrt_destroy_tensor_set": (POINTER,),
    "nrt_execute": (POINTER, POINTER, POINTER),
    "nrta_execute_schedule": (POINTER, POINTER, POINTER, c_int, POINTER, POINTER),
    "nrta_is_completed": (c_uint64, POINTER),
}
TENSOR_INFO = "256siNiPI0P"
"""name, usage, size, dtype, shape, ndim, with C's own padding."""


def store(address, kind, value):
    kind.from_address(address).value = value


class Runtime:
    def __init__(self, target="trn2", cores=4):
        self.target, self.cores = target, cores
        self.memory, self.queue_limit = 1 << 30, 63
        self.lnc = self.environment = None
        self.statuses = {}
        """What to return instead, by the name of a function, or `"launch"`."""
        self.calls, self.launches, self.ranks = Counter(), Counter(), set()
        self.deepest_queue = 0
        self.crashes = []
        """What would have been undefined behaviour."""
        self.tensors, self.sets, self.models, self.infos = {}, {}, {}, {}
        self.queues, self.asked = defaultdict(deque), Counter()
        self._handles = itertools.count(1 << 40, 8)  # Too large for an int, to catch a pointer passed as one.
        self._callbacks = {name: CFUNCTYPE(c_int, *types)(self._guarded(name)) for name, types in PROTOTYPES.items()}
        self.library = SimpleNamespace(
            **{name: ctypes.cast(callback, CFUNCTYPE(c_int)) for name, callback in self._callbacks.items()}
        )

    def _guarded(self, name):
        def call(*arguments):
            self.calls[name] += 1
            if self.lnc is None and name != "nrt_init":
                return UNINITIALIZED
            try:
                return self.statuses.get(name) or getattr(self, name)(*arguments) or 0
            except Exception:
                self.crashes.append(traceback.format_exc())
                return FAILURE

        return call

    def _add(self, table, address, value):
        handle = next(self._handles)
        table[handle] = value
        store(address, c_void_p, handle)

    def nrt_init(self, framework, version, layer_version):
        if framework != 1 or self.lnc is not None:
            return FAILURE
        self.lnc = int(os.environ.get("NEURON_LOGICAL_NC_CONFIG", 2 if self.target == "trn2" else 1))
        self.environment = dict(os.environ)
        if visible := os.environ.get("NEURON_RT_VISIBLE_CORES"):
            first, _, last = visible.partition("-")
            self.cores = int(last or first) - int(first) + 1

    def nrt_close(self):
        self.lnc = None

    def nrt_get_visible_vnc_count(self, count):
        store(count, c_uint32, self.cores)

    def nrt_load(self, data, size, core, count, model, ranks=None):
        neff = pickle.loads(ctypes.string_at(data, size)[1024:])
        if (neff["target"], neff["lnc"], count) != (self.target, self.lnc, -1) or not 0 <= core < self.cores:
            return INVALID
        if neff["collectives"] and ranks is None:
            return INVALID
        kernel = getattr(sim.load_module(neff["source"], "kernels.py"), neff["function"])
        self._add(self.models, model, SimpleNamespace(**neff, core=core, kernel=kernel))

    def nrt_load_collectives(self, data, size, core, count, rank, ranks, model):
        if ranks > 1 and "NEURON_RT_ROOT_COMM_ID" not in self.environment:
            return FAILURE
        self.ranks.add((rank, ranks))
        return self.nrt_load(data, size, core, count, model, ranks)

    def nrt_unload(self, model):
        del self.models[model]

    def nrt_get_model_tensor_info(self, handle, result):
        model = self.models[handle]
        listed = [(0, spec) for spec in model.inputs] + [(1, spec) for spec in reversed(model.outputs)]
        entries = [
            struct.pack(TENSOR_INFO, spec["name"].encode(), usage, spec["size"], 0, 0, 0) for usage, spec in listed
        ]
        info = ctypes.create_string_buffer(struct.pack("Q", len(entries)) + b"".join(entries))
        self.infos[ctypes.addressof(info)] = info
        store(result, c_void_p, ctypes.addressof(info))

    def nrt_free_model_tensor_info(self, info):
        del self.infos[info]

    def nrt_tensor_allocate(self, placement, core, size, name, tensor):
        if placement != 0 or not size or not 0 <= core < self.cores:
            return INVALID
        if size + sum(each.data.size for each in list(self.tensors.values()) if each.core == core) > self.memory:
            return RESOURCE
        self._add(self.tensors, tensor, SimpleNamespace(core=core, data=np.full(size, 0xFF, np.uint8)))

    def nrt_tensor_free(self, tensor):
        del self.tensors[c_void_p.from_address(tensor).value]

    def nrt_tensor_write(self, tensor, data, offset, size):
        self.tensors[tensor].data[offset : offset + size] = np.frombuffer(ctypes.string_at(data, size), np.uint8)

    def nrt_tensor_read(self, tensor, data, offset, size):
        if offset + size > self.tensors[tensor].data.size:
            return INVALID
        ctypes.memmove(data, self.tensors[tensor].data[offset:].ctypes.data, size)

    def nrt_tensor_copy(self, source, start, target, offset, size):
        if self.tensors[source].core != self.tensors[target].core:
            return INVALID
        self.tensors[target].data[offset : offset + size] = self.tensors[source].data[start : start + size]

    def nrt_allocate_tensor_set(self, result):
        self._add(self.sets, result, {})

    def nrt_add_tensor_to_tensor_set(self, tensors, name, tensor):
        self.sets[tensors][name.decode()] = tensor

    def nrt_destroy_tensor_set(self, tensors):
        del self.sets[c_void_p.from_address(tensors).value]

    def nrt_execute(self, handle, inputs, outputs):
        model = self.models[handle]
        given, made = ({name: self.tensors[x] for name, x in self.sets[each].items()} for each in (inputs, outputs))
        for specs, bound in ((model.inputs, given), (model.outputs, made)):
            for spec in specs:
                tensor = bound.get(spec["name"])
                if tensor is None or (tensor.data.size, tensor.core) != (spec["size"], model.core):
                    return INVALID
        arrays = [np.zeros(size, dtype_named(dtype)) for size, dtype in model.parameters]
        for spec in model.inputs:
            arrays[spec["place"]] = given[spec["name"]].data.view(arrays[spec["place"]].dtype).copy()
        results = self._simulate(model, arrays)
        for spec in model.outputs:
            value = arrays[spec["argument"]] if "argument" in spec else results[spec["place"]]
            made[spec["name"]].data[:] = value.reshape(-1).view(np.uint8)
        self.launches[model.core] += 1
        made_a_nan = any(result.dtype.kind == "f" and np.isnan(result).any() for result in results)
        return self.statuses.get("launch") or MADE_A_NAN * made_a_nan

    def _simulate(self, model, arrays):
        with contextlib.ExitStack() as stack:
            stack.enter_context(sim.configured(model.target, lnc=model.lnc))
            if model.files:
                stack.enter_context(contextlib.chdir(stack.enter_context(tempfile.TemporaryDirectory())))
            for name, content in model.files.items():
                Path(name).write_bytes(content)
            return model.kernel[model.lnc](*arrays)

    def nrta_execute_schedule(self, model, inputs, outputs, number, status, sequence):
        core = self.models[model].core
        queue = self.queues[core]
        if number != 0:
            return INVALID
        if len(queue) >= self.queue_limit:
            return QUEUE_FULL
        queue.append(((core << 48) | next(self._handles), (model, inputs, outputs), status))
        store(sequence, c_uint64, queue[-1][0])
        self.deepest_queue = max(self.deepest_queue, len(queue))

    def nrta_is_completed(self, sequence, answer):
        queue = self.queues[sequence >> 48]
        self.asked[sequence] += 1
        while self.asked[sequence] > 2 + self.queue_limit and queue and queue[0][0] <= sequence:
            _, operands, status = queue.popleft()
            store(status, c_int, self.nrt_execute(*operands))
        store(answer, ctypes.c_bool, not queue or queue[0][0] > sequence)
