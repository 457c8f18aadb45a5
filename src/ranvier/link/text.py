"""The host's program as text."""

from collections.abc import Iterator, Sequence

from ranvier.runtime.program import Call, If, Release, Rename, Repeat, Step

INDENT = "  "


def steps_text(steps: Sequence[Step]) -> str:
    return "".join(f"{line}\n" for line in _lines(steps, ""))


def _lines(steps: Sequence[Step], indent: str) -> Iterator[str]:
    inner = indent + INDENT
    for step in steps:
        if isinstance(step, Call):
            yield f"{indent}{', '.join(step.results)} = {step.launch}({', '.join(step.arguments)})"
            yield from (f"{inner}{kernel.function}" for kernel in step.kernels)
        elif isinstance(step, Rename):
            yield f"{indent}{', '.join(step.targets)} = {', '.join(step.sources)}"
        elif isinstance(step, Release):
            yield f"{indent}release {', '.join(step.names)}"
        elif isinstance(step, Repeat):
            yield f"{indent}repeat {step.count}:"
            yield from _lines(step.body, inner)
        elif isinstance(step, If):
            yield f"{indent}if {step.predicate}:"
            yield from _lines(step.then, inner)
            yield f"{indent}else:"
            yield from _lines(step.otherwise, inner)
        else:
            yield f"{indent}loop:"
            yield from _lines(step.condition, inner)
            yield f"{inner}leave unless {step.predicate}"
            yield from _lines(step.body, inner)
