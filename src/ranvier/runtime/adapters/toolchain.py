"""Has the vendor's `nki` and `neuronx-cc` compile a launch to a NEFF. That needs no device."""

import importlib.metadata
import json
import os
import re
import subprocess
import sys
import sysconfig
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from . import machine
from .base import DeviceError, Launch, Neff

RELEASES: dict[tuple[int, ...], tuple[int, ...]] = {(0, 6): (2, 27), (0, 7): (2, 28)}
"""The `neuronx-cc` that was released with each `nki` that can read Ranvier's kernels."""
INSTALL = (
    "Install the pair from Neuron SDK 2.32, with the SDK's own package index, as its setup guide says: "
    "pip install 'nki==0.6.*' 'neuronx-cc==2.27.*'. The packages of those names on PyPI are placeholders."
)
_LOG_LINES = 20


def is_installed() -> bool:
    try:
        versions()
    except DeviceError as error:
        return error.code != "no-toolchain"
    return True


def versions() -> dict[str, str]:
    """The installed tools' versions, if they suit Ranvier and each other."""
    found = {}
    for tool in ("nki", "neuronx-cc"):
        try:
            found[tool] = importlib.metadata.version(tool)
        except importlib.metadata.PackageNotFoundError:
            problem = f"making NEFFs needs the vendor's {tool}, which is not installed"
            advice = "Or run `ranvier build` on another machine that has them."
            raise DeviceError("no-toolchain", f"{problem}. {INSTALL} {advice}") from None
    nki, compiler = (tuple(map(int, re.findall(r"\d+", version)[:2])) for version in found.values())
    if nki < min(RELEASES):
        problem = f"nki {found['nki']} is too old for Ranvier's kernels"
    elif RELEASES.get(nki, compiler) != compiler:
        problem = f"nki {found['nki']} and neuronx-cc {found['neuronx-cc']} are from different releases"
    else:
        return found
    raise DeviceError("wrong-toolchain", f"{problem}. {INSTALL}")


def build(launch: Launch) -> Neff:
    data, report = assemble(launch.source, launch.name, launch.target, launch.lnc, launch.parameters)
    return Neff(np.frombuffer(data, np.uint8), report, versions())


def assemble(
    source: str,
    function: str,
    target: str,
    lnc: int,
    parameters: Sequence[tuple[int, np.dtype[Any]]],
    output_names: Sequence[str] | None = None,
    beside: Mapping[str, bytes] | None = None,
) -> tuple[bytes, dict[str, Any]]:
    """The NEFF of one function, and what the toolchain says of its tensors. `beside` holds files that the source reads.

    The tools run in a process of their own: they read the environment as they are imported, they can crash, and this
    process may have the simulator in the place of `nki`.
    """
    tools = versions()
    request = {
        "function": function,
        "target": machine.core_design(target),
        "lnc": lnc,
        "parameters": [(size, dtype.name) for size, dtype in parameters],
        "output_names": output_names,
    }
    try:
        with tempfile.TemporaryDirectory(prefix="ranvier-") as name:
            folder = Path(name)
            contents = {"kernels.py": source.encode(), "request.json": json.dumps(request).encode(), **(beside or {})}
            for file, content in contents.items():
                (folder / file).write_bytes(content)
            done = subprocess.run(
                [sys.executable, "-P", str(Path(__file__).resolve().with_name("toolchain_process.py"))],
                cwd=folder,
                env=_environment(target, lnc),
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
            )
            if done.returncode:
                raise _refusal(function, tools, done)
            return (folder / "kernel.neff").read_bytes(), json.loads((folder / "report.json").read_bytes())
    except OSError as error:
        advice = "TMPDIR says where they go."
        raise DeviceError("unwritable-file", f"cannot keep the toolchain's files: {error}. {advice}") from None


def _environment(target: str, lnc: int) -> dict[str, str]:
    # NEURON_CC_FLAGS was meant for the graph compiler, and may hold flags that only Ranvier knows.
    environment = {key: value for key, value in os.environ.items() if key != "NEURON_CC_FLAGS"}
    return environment | {
        machine.TARGET_VARIABLE: machine.core_design(target),
        machine.LNC_VARIABLE: str(lnc),
        "PYTHONPATH": os.pathsep.join(map(os.path.abspath, filter(None, sys.path))),
        # The environment need not be activated, and `neuronx-cc` further along may be a script that calls Ranvier.
        "PATH": os.pathsep.join([sysconfig.get_path("scripts"), os.environ.get("PATH", os.defpath)]),
    }


def _refusal(function: str, tools: Mapping[str, str], done: subprocess.CompletedProcess[bytes]) -> DeviceError:
    log = "\n".join(done.stdout.decode(errors="replace").strip().splitlines()[-_LOG_LINES:])
    named = " and ".join(f"{tool} {version}" for tool, version in tools.items())
    if done.returncode == os.EX_UNAVAILABLE:
        return DeviceError("wrong-toolchain", f"{named} lack what Ranvier calls: {log}\n{INSTALL}")
    ending = f"signal {-done.returncode}" if done.returncode < 0 else f"status {done.returncode}"
    return DeviceError(
        "toolchain-failure",
        f"{named} could not compile {function}, and ended with {ending}:\n{log}\n"
        "A smaller --max-instructions or another --lnc may get past it. Please report it to Ranvier.",
    )
