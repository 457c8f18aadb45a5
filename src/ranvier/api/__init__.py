"""From a model in any format to a package."""

import logging
import os
import time
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from types import MappingProxyType
from typing import Any

from ranvier import compiler, reproducer
from ranvier.api import cache as caches
from ranvier.api.journal import Journal, journal_for
from ranvier.api.weights import Weights, bind
from ranvier.base import progress
from ranvier.base.dtypes import Array
from ranvier.base.files import StrPath
from ranvier.base.gc import collector_paused
from ranvier.device.chip import default_chip
from ranvier.errors import InputError, InternalError, UsageError, collecting_notices, notify, require_extra
from ranvier.graph import text
from ranvier.graph.ir import Model
from ranvier.options import Options, Settings
from ranvier.runtime.code import Code
from ranvier.runtime.package import Package

__all__ = ["build", "compile", "read_model"]

PT2_SUFFIX = ".pt2"
_DEFAULTS = Options()


def compile(
    model: StrPath | bytes,
    target: str | None = None,
    lnc: int | None = None,
    auto_cast: str = _DEFAULTS.auto_cast,
    auto_cast_type: str = _DEFAULTS.auto_cast_type,
    *,
    weights: Weights | None = None,
    framework: str = "XLA",
    io_config: StrPath | Mapping[str, Any] | None = None,
    keep_fp32: Iterable[str] = (),
    native_int64: bool = _DEFAULTS.native_int64,
    narrow_float64: bool = _DEFAULTS.narrow_float64,
    optlevel: int = _DEFAULTS.optlevel,
    max_instructions: int = _DEFAULTS.max_instructions,
    cache: bool | StrPath = True,
    dump_ir: StrPath | None = None,
    verbose: bool = False,
) -> Package:
    """Compiles HLO or StableHLO, given as a path, bytes or text, or the path of a `.pt2` file.

    `weights` gives values to parameters, by name or position. They are packed, and `run` takes only the others.
    A SavedModel's folder is known by its files, and a frozen GraphDef needs `framework="TENSORFLOW"`.
    `cache` is a folder or URL, `True` for the default cache, or `False` for none.
    """
    target, lnc = default_chip(target, lnc)
    options = Options(
        target=target,
        lnc=lnc,
        auto_cast=auto_cast,
        auto_cast_type=auto_cast_type,
        keep_fp32=(keep_fp32,) if isinstance(keep_fp32, str) else tuple(keep_fp32),
        native_int64=native_int64,
        narrow_float64=narrow_float64,
        optlevel=optlevel,
        max_instructions=max_instructions,
    )
    settings = Settings(
        options,
        cache=cache if isinstance(cache, bool) else os.fspath(cache),
        dump_ir=None if dump_ir is None else Path(dump_ir),
        verbose=logging.INFO if verbose else logging.WARNING,
    )
    return build(_from_framework(model, framework, io_config), settings, weights=weights)


def _from_framework(model: StrPath | bytes, framework: str, io_config: Any) -> StrPath | bytes:
    from ranvier.frontends import tensorflow

    if (name := str(framework).upper()) not in ("XLA", "TENSORFLOW"):
        raise UsageError("bad-option", f"the framework must be XLA or TENSORFLOW, not {framework!r}.")
    if name == "TENSORFLOW" or tensorflow.is_saved_model(model):
        if not isinstance(model, str | os.PathLike):
            raise UsageError("bad-option", f"give a TensorFlow model by its path, not as a {type(model).__name__}.")
        return tensorflow.to_hlo(model, io_config)
    if io_config is not None:
        raise UsageError(
            "bad-option", 'io_config is for TensorFlow models. For a GraphDef, add framework="TENSORFLOW".'
        )
    return model


def read_model(source: StrPath | bytes) -> Model:
    return compiler.blaming("in pass `read`", lambda: _read(source))


def _read(source: StrPath | bytes) -> Model:
    if not isinstance(source, str | bytes | os.PathLike):
        advice = "Give a path, or HLO as bytes or text. PyTorch models go to ranvier.torch.trace."
        raise InputError("unknown-format", f"cannot compile a {type(source).__name__}. {advice}")
    if path := path_ending(source, reproducer.SUFFIX):
        return reproducer.read(path)
    if path := path_ending(source, PT2_SUFFIX):
        require_extra("torch", f"reading {path}")
        from ranvier.frontends.torch import read_exported

        return read_exported(path)
    from ranvier.frontends import hlo

    with collector_paused():
        return hlo.read(source)


def path_ending(source: StrPath | bytes, suffix: str) -> Path | None:
    return Path(source) if isinstance(source, str | os.PathLike) and os.fspath(source).endswith(suffix) else None


@collector_paused()
def build(
    model: Model | StrPath | bytes,
    settings: Settings,
    state: Mapping[str, Array | None] = MappingProxyType({}),
    *,
    weights: Weights | None = None,
) -> Package:
    """`state` gives the first values of the model's state, by parameter name. `None` leaves one without a value."""
    with journal_for(settings) as journal, progress.bar("compiling", None):
        start = time.perf_counter()
        read = model if isinstance(model, Model) else read_model(model)
        read = read if weights is None else bind(read, weights)
        journal.describe(read)
        journal.stage("read", time.perf_counter() - start, lambda: text.dump(read.graph))
        try:
            code = _cached_code(read, settings, journal)
            start = time.perf_counter()
            package = compiler.blaming("in pass `pack`", lambda: Package.assemble(code, read.weights, state))
        except InternalError as error:
            raise InternalError(error.code, f"{error.message}\n{reproducer.leave(read, settings.options)}") from error
        journal.stage("pack", time.perf_counter() - start)
        journal.summarise(package.program)
    return package


def _cached_code(model: Model, settings: Settings, journal: Journal) -> Code:
    stages: list[tuple[str, float]] = []

    def observe(name: str, seconds: float, show: Callable[[], str]) -> None:
        stages.append((name, seconds))
        journal.stage(name, seconds, show)

    def compile_afresh() -> Code:
        return Code.of(model, compiler.compile_model(model, settings.options, observe))

    if settings.cache is False:
        return compile_afresh()
    slot = caches.Slot(caches.location(settings.cache), model, settings.options)
    if settings.dump_ir is None and (entry := slot.load()):
        journal.note(f"  cache hit: {slot.name}; the next times are from when it was stored")
        for name, seconds in entry.stages:
            journal.stage(name, seconds)
        for notice in entry.notices:
            notify(notice)
        return entry.code
    with collecting_notices() as notices:
        code = compile_afresh()
    slot.store(caches.Entry(code, notices, stages))
    return code
