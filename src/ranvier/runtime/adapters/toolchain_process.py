"""The program that `toolchain.py` starts, in a folder that holds `request.json` and `kernels.py`.

It leaves `kernel.neff` and `report.json` there.
"""

import importlib
import inspect
import json
import os
import sys
import traceback
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np

FOLDER = Path.cwd()
NEFF = FOLDER / "kernel.neff"


def compile_only(kernel: Any, inputs: dict[str, Any], request: dict[str, Any]) -> dict[str, Any]:
    """The calls that lie under a kernel's call, which the vendor's nki-library makes too. They open no device."""
    driver = importlib.import_module("nki.compiler.ncc_driver")
    (FOLDER / "artifacts").mkdir()
    options = driver.CompileOptions(
        target=request["target"], lnc=request["lnc"], artifacts_dir=str(FOLDER / "artifacts"), output_path=str(NEFF)
    ).disable_backend_optimizations()  # As a plain call does: the engines keep the kernel's own order.
    # The front end that a plain call uses: a parser in nki 0.6, and a tracer from 0.7.
    frontends = importlib.import_module("nki.compiler.frontend")
    frontend = getattr(frontends, "resolve_frontend_cls", lambda: frontends.ParserFrontend)()
    lowered = importlib.import_module("nki.compiler.driver").compile_to_bir(
        kernel,
        frontend=frontend(),
        inputs=inputs,
        compile_opts=options,
        output_names=request["output_names"],
        enable_cache=False,
    )
    described = lowered.descriptor
    report = {
        "inputs": [spec.name for spec in described.input_specs],
        "outputs": [spec.name for spec in described.output_specs],
        "collectives": bool(lowered.has_collectives),
    }
    driver.compile_bir_to_neff(options, lowered, [], report["inputs"], report["outputs"])
    return report


def compile_by_calling(kernel: Any, inputs: dict[str, Any]) -> dict[str, Any]:
    """The one way that the vendor documents. The call fails to open a device, and by then it has left the NEFF."""
    try:
        kernel(*inputs.values())
    except Exception:
        traceback.print_exc()
    for made in Path(os.environ["NKI_ARTIFACTS_DIR"]).rglob("*.neff"):
        made.replace(NEFF)
    return {"collectives": "nki.collectives" in (FOLDER / "kernels.py").read_text()}


def main() -> int:
    request = json.loads((FOLDER / "request.json").read_bytes())
    # `nki` reads the first as it is imported. No machine has that core, so a call cannot run the kernel on rubbish.
    os.environ.update(NKI_ARTIFACTS_DIR=str(FOLDER / "called"), NEURON_RT_VISIBLE_CORES="9999")
    sys.path.insert(0, str(FOLDER))
    kernel = getattr(importlib.import_module("kernels"), request["function"])
    names = list(inspect.signature(getattr(kernel, "func", kernel)).parameters)
    inputs = {
        name: np.empty(size, getattr(ml_dtypes, dtype, dtype))
        for name, (size, dtype) in zip(names, request["parameters"], strict=True)
    }
    try:
        report = compile_only(kernel[request["lnc"]], inputs, request)
    except (ImportError, AttributeError, TypeError) as error:  # The vendor may change those calls without notice.
        if request["output_names"]:
            print(error)
            return os.EX_UNAVAILABLE
        report = compile_by_calling(kernel[request["lnc"]], inputs)
    if not NEFF.is_file():
        print("No NEFF was made.")
        return 1
    (FOLDER / "report.json").write_text(json.dumps(report | {"parameters": names}))
    return 0


if __name__ == "__main__":
    sys.exit(main())
