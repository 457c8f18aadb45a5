"""Native PyTorch lists only the compiling rank's own replica group, and StableHLO's parser wants every rank listed.

So the missing ranks are added to the text, in further groups, and those are taken out of the parsed module again.
"""

import re

from ranvier.frontends.hlo import limits
from ranvier.frontends.hlo.ranks import listed_groups
from ranvier.frontends.hlo.schema import Proto

Groups = tuple[tuple[int, ...], ...]

_ONE_GROUP = re.compile(
    r"replica_groups = dense<(?:\[\[)?(\d{1,9}(?:, ?\d{1,9})*+)(?:\]\])?> : tensor<1x(\d{1,9})xi64>"
)


def completed(text: str) -> tuple[str, set[Groups]]:
    """The text, and the lists of groups that were completed. The first group of each is the real one."""
    added: set[Groups] = set()

    def complete(match: re.Match[str]) -> str:
        group = tuple(map(int, match[1].split(",")))
        size, highest = len(group), max(group)
        if size != int(match[2]) or len(set(group)) < size or not size <= highest < limits.RANKS:
            return match[0]
        missing = sorted(set(range((highest // size + 1) * size)) - set(group))
        groups = (group, *(tuple(missing[start : start + size]) for start in range(0, len(missing), size)))
        added.add(groups)
        return f"replica_groups = dense<{[list(each) for each in groups]}> : tensor<{len(groups)}x{size}xi64>"

    return _ONE_GROUP.sub(complete, text), added


def restore(module: Proto, added: set[Groups]) -> None:
    for computation in module.computations if added else ():
        for instruction in computation.instructions:
            groups = tuple(map(tuple, listed_groups(instruction)))
            if groups in added:
                for field in ("replica_groups", "collective_device_list", "iota_collective_device_list"):
                    instruction.ClearField(field)
                instruction.replica_groups.add(replica_ids=groups[0])
