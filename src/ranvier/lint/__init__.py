"""A static check of NKI source: the subset of Python that the vendor's front end reads, and the use of its API."""

import ast
import re

from ranvier.lint.api import check_api
from ranvier.lint.device_rules import check_device_rules
from ranvier.lint.language import check_language
from ranvier.lint.loops import check_loops
from ranvier.lint.module import Finding, Module
from ranvier.options import require_target
from ranvier.target import TARGETS

__all__ = ["Finding", "lint"]


def lint(source: str | bytes, target: str | None = None) -> list[Finding]:
    """What is wrong with a module's kernels, in line order. Nothing is run, and host code is left alone.

    Without a `target`, the kernels are for the chips that the module's docstring names, or else for any.
    """
    if target is not None:
        require_target(target)
    try:
        module = Module(ast.parse(source))
    except SyntaxError as error:
        return [Finding(error.lineno or 1, error.offset or 1, "error", "syntax", error.msg)]
    except (RecursionError, MemoryError):
        return [Finding(1, 1, "error", "syntax", "the source is nested too deeply for Python's parser")]
    if not module.kernels:
        return [Finding(1, 1, "warning", "no-kernel", "no function has `@nki.jit` or uses NKI, so none was checked")]
    named = [target] if target else TARGETS.keys() & re.findall(r"\w+", (ast.get_docstring(module.tree) or "").lower())
    generations = {TARGETS[name].generation for name in named or TARGETS}
    return sorted(
        {*check_language(module), *check_api(module), *check_loops(module), *check_device_rules(module, generations)}
    )
