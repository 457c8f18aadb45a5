"""Names for the emitted code, made from the model's own. Those are the user's text, so only letters and digits stay."""

import re
from collections import Counter
from collections.abc import Sequence

from ranvier.base.location import Source
from ranvier.kernel.steps import Run, Tensor

LABEL_MAX = 40


def label(tensor: Tensor, parts: int = 1) -> str:
    """The last `parts` of a weight's or an input's path, or else the op that makes the tensor."""
    path = (
        tensor.name.split(".")[-parts:]
        if tensor.name
        else [re.split(r"::|/", tensor.source.name)[-1].partition(".")[0]]
    )
    words = re.findall(r"[a-z0-9]+", " ".join(path).lower())
    return "_".join(words)[-LABEL_MAX:].lstrip("0123456789_") or "tensor"


def operand_names(run: Run) -> list[str]:
    """No tile or counter ends as these do."""
    counts: Counter[str] = Counter()
    names = []
    for number, tensor in enumerate(run.tensors):
        stem = label(tensor).rstrip("0123456789_")
        counts[stem] += 1
        names.append(
            f"{stem}{counts[stem] if counts[stem] > 1 else ''}_{'out' if number in run.kernel.written else 'in'}"
        )
    return names


def layer_of(sources: Sequence[Source]) -> str:
    return next((source.module for source in sources if source.module), "")
