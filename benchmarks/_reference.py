"""The reference models, which lie beside the checkout or where RANVIER_SHARED says."""

import importlib.util
import os
import sys
from pathlib import Path
from types import ModuleType


def folder() -> Path:
    found = Path(os.environ.get("RANVIER_SHARED", Path(__file__).resolve().parents[2] / "shared"))
    if not (found / "hlo").is_dir():
        print(f"Skipped: the reference models are not in {found}.")
        sys.exit(0)
    return found


def module(relative: str) -> ModuleType:
    path = folder() / relative
    spec = importlib.util.spec_from_file_location(path.stem, path)
    assert spec and spec.loader
    loaded = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(loaded)
    return loaded
