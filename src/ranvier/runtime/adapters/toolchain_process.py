"""The program that `toolchain.py` starts, in a folder that holds `request.json` and `kernels.py`.

The vendor documents one way to a NEFF, which is to call the kernel. That opens the device and runs the kernel, and with
collectives it needs every rank. These are the calls that lie under it, which the vendor's nki-library makes too.
"""

import importlib
import inspect
import json
import os
import sys
from pathlib import Path

import ml_dtypes
import numpy as np


def main() -> int:
    try:
        compile_to_bir = importlib.import_module("nki.compiler.driver").compile_to_bir
        frontend = importlib.import_module("nki.compiler.frontend").ParserFrontend
        driver = importlib.import_module("nki.compiler.ncc_driver")
        make_options, compile_bir_to_neff = driver.CompileOptions, driver.compile_bir_to_neff
    except (ImportError, AttributeError) as error:
        print(error)
        return os.EX_UNAVAILABLE
    folder = Path.cwd()
    request = json.loads((folder / "request.json").read_bytes())
    sys.path.insert(0, str(folder))
    kernel = getattr(importlib.import_module("kernels"), request["function"])
    names = list(inspect.signature(kernel.func).parameters)
    inputs = {
        name: np.empty(size, getattr(ml_dtypes, dtype, dtype))
        for name, (size, dtype) in zip(names, request["parameters"], strict=True)
    }
    (folder / "artifacts").mkdir()
    options = make_options(
        target=request["target"],
        lnc=request["lnc"],
        artifacts_dir=str(folder / "artifacts"),
        output_path=str(folder / "kernel.neff"),
    ).disable_backend_optimizations()  # As a plain call does: the engines keep the kernel's own order.
    lowered = compile_to_bir(
        kernel[request["lnc"]],
        frontend=frontend(),
        inputs=inputs,
        compile_opts=options,
        output_names=request["output_names"],
        enable_cache=False,
    )
    described = lowered.descriptor
    report = {
        "parameters": names,
        "inputs": [spec.name for spec in described.input_specs],
        "outputs": [spec.name for spec in described.output_specs],
        "aliases": [(int(source), int(output)) for source, output in described.aliases],
        "collectives": bool(lowered.has_collectives),
    }
    compile_bir_to_neff(options, lowered, [], report["inputs"], report["outputs"])
    if not (folder / "kernel.neff").is_file():
        print("neuronx-cc left no NEFF")
        return 1
    (folder / "report.json").write_text(json.dumps(report))
    return 0


if __name__ == "__main__":
    sys.exit(main())
