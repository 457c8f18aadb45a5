"""An entry point: one compiled program, with the weights and state that it uses."""

import os
import shutil
import tempfile
import weakref
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from types import ModuleType
from typing import Any

from ranvier.base import files
from ranvier.base.dtypes import Array
from ranvier.runtime import runner, storage, unzipped
from ranvier.runtime.adapters import Launch, Neff
from ranvier.runtime.code import KERNELS, Code
from ranvier.runtime.memory import Core, DeviceArray, Lock, State, Traffic, Weight


@dataclass(eq=False)
class Entry:
    code: Code
    weights: Mapping[str, Weight] | None
    """By the tensor's name in the program. `None` if the model was compiled without values."""
    state: State
    traffic: Traffic
    neffs: Mapping[str, Neff] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self._lock = Lock()
        self.resident: dict[Core, dict[str, DeviceArray]] = {}
        self._launches: dict[str, dict[str, Launch]] = {}

    def set_weights(self, weights: Mapping[str, Weight] | None) -> None:
        with self._lock:
            self.weights, self.resident = weights, {}

    def set_neffs(self, neffs: Mapping[str, Neff]) -> None:
        with self._lock:
            self.neffs, self._launches = neffs, {}

    def unload(self) -> None:
        self.set_weights(self.weights)

    def stored(self) -> list[Array]:
        """What the host holds, perhaps in a file."""
        state = [x.buffer for x in list(self.state.arrays.values()) if x.core is None and not x.lost]
        return [*(x.data for x in (self.weights or {}).values()), *state, *(x.data for x in self.neffs.values())]

    def weights_on(self, core: Core) -> dict[str, DeviceArray]:
        with self._lock:
            assert self.weights is not None
            if core.adapter.shares_memory or core not in self.resident:
                storage.require_unchanged(self.stored())
            if core not in self.resident:
                resident = {}
                for name, weight in self.weights.items():
                    resident[name] = weight.on(core, self.traffic)
                    storage.let_go([weight.data])
                self.resident[core] = resident
            return self.resident[core]

    def launches(self, device: str) -> dict[str, Launch]:
        with self._lock:
            if device not in self._launches:
                kernels = _Kernels(self.code.source, simulated=device == "sim")
                self._launches[device] = runner.launches_of(self.code.manifest, self.code.source, kernels, self.neffs)
            return self._launches[device]


class _Kernels:
    """Gives a function of the NKI source by its name. The source is executed when the first is asked for."""

    def __init__(self, source: str, *, simulated: bool) -> None:
        self._source, self._simulated = source, simulated
        self._lock = Lock()
        self._module: ModuleType | None = None

    def __call__(self, name: str) -> Any:
        with self._lock:
            self._module = self._module or self._load()
        return getattr(self._module, name)

    def _load(self) -> ModuleType:
        if self._simulated:
            from ranvier import sim

            return sim.load_module(self._source, KERNELS)
        # The vendor's `nki` needs a real file.
        with files.writing(f"a temporary file in {tempfile.gettempdir()} (TMPDIR)"):
            folder = Path(tempfile.mkdtemp(prefix="ranvier-"))
            weakref.finalize(self, _remove, folder, os.getpid())
            (folder / KERNELS).write_bytes(self._source.encode())
        return unzipped.import_kernels(folder / KERNELS, self)


def _remove(folder: Path, owner: int) -> None:
    if os.getpid() == owner:  # A forked child must leave its parent's file.
        shutil.rmtree(folder, ignore_errors=True)


_digests: weakref.WeakKeyDictionary[Weight, bytes] = weakref.WeakKeyDictionary()


def _identity(weight: Weight) -> tuple[str, bytes]:
    if weight not in _digests:
        _digests[weight] = storage.digest(weight.data)
    return weight.data.dtype.name, _digests[weight]


def shared_with(weights: Mapping[str, Weight], others: Sequence[Mapping[str, Weight]]) -> dict[str, Weight]:
    """`weights`, with those of `others` in place of equal ones.

    Two equal weights of one entry point stay two, since no launch may be given the same tensor twice.
    """
    sizes = {weight.data.nbytes for weight in weights.values()}
    known: defaultdict[tuple[str, bytes], list[Weight]] = defaultdict(list)
    for weight in dict.fromkeys(x for other in others for x in other.values() if x.data.nbytes in sizes):
        known[_identity(weight)].append(weight)
    sizes = {each[0].data.nbytes for each in known.values()}
    used: Counter[tuple[str, bytes]] = Counter()
    shared = {}
    for name, weight in weights.items():
        if weight.data.nbytes in sizes and used[key := _identity(weight)] < len(known[key]):
            shared[name] = known[key][used[key]]
            used[key] += 1
    if all(weights[name] is weight for name, weight in shared.items()):
        return dict(weights)
    # The rest move to a file of their own, so that the one which holds the duplicates is freed.
    rest = {name: weight.data for name, weight in weights.items() if name not in shared}
    copies = storage.keep(([data] for data in rest.values()), sum(data.nbytes for data in rest.values()))
    shared |= {name: Weight(copy.view(data.dtype)) for (name, data), copy in zip(rest.items(), copies, strict=True)}
    return {name: shared[name] for name in weights}
