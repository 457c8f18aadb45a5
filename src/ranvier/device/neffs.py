"""NEFFs, kept in the compile cache so that the vendor's toolchain compiles each launch once."""

import json
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor, as_completed

import numpy as np

from ranvier import __version__
from ranvier.base import store
from ranvier.runtime.adapters import Launch, Neff, machine, toolchain


def build(launch: Launch, cache: bool | str = True) -> Neff:
    """`cache` is a folder or URL, `True` for the default cache, or `False` for none."""
    tools = toolchain.versions()
    if cache is False:
        return toolchain.build(launch)
    parameters = [(size, dtype.name) for size, dtype in launch.parameters]
    chip = machine.core_design(launch.target), launch.lnc
    description = [__version__, tools, chip, launch.name, parameters, launch.in_place, launch.source]
    place = store.Place(store.location(cache), json.dumps(description).encode())
    if stored := place.read():
        binding, _, data = stored.partition(b"\n")
        return Neff(np.frombuffer(data, np.uint8), json.loads(binding), tools)
    neff = toolchain.build(launch)
    place.write(json.dumps(neff.binding).encode() + b"\n" + neff.data.tobytes())
    return neff


def build_all(
    launches: Mapping[str, Launch], cache: bool | str, jobs: int, advance: Callable[[], object]
) -> dict[str, Neff]:
    pool = ThreadPoolExecutor(jobs)
    try:
        futures = {key: pool.submit(build, launch, cache) for key, launch in launches.items()}
        for future in as_completed(futures.values()):
            future.result()
            advance()
    finally:
        pool.shutdown(cancel_futures=True)
    return {key: future.result() for key, future in futures.items()}
