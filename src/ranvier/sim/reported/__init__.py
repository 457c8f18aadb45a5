"""The rules that others have found on real devices, and that the vendor's documents do not give.

They are checked on a finished trace, so the instructions themselves stay as the vendor documents them.
"""

from ranvier.sim.reported import collectives, compute, cores, loops, psum, transfers
from ranvier.sim.reported.catalogue import Breach
from ranvier.sim.reported.survey import Survey
from ranvier.sim.trace import Trace

_OF_ONE_CORE = (compute.check, psum.check, loops.check, transfers.check, collectives.check)


def find_breaches(trace: Trace, cautious: bool) -> list[Breach]:
    """One for each rule and line. With `cautious`, the disputed ones too."""
    surveys = [Survey(trace, core, cautious) for core in trace.cores]
    found = [breach for survey in surveys for check in _OF_ONE_CORE for breach in check(survey)]
    if len(surveys) == 2:
        found += cores.check(*surveys)
    unique: dict[object, Breach] = {}
    for breach in found:
        if cautious or not breach.disputed:
            unique.setdefault((breach.rule, breach.site), breach)
    return list(unique.values())
