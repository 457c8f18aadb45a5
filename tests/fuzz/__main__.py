"""Compiles random graphs, runs them on the strict simulator and compares with XLA CPU: `make fuzz`."""

import argparse
import os
import sys
from collections import Counter
from pathlib import Path

# Compiling the reference is most of the cost of a small graph, and running it is almost none.
os.environ.setdefault(
    "XLA_FLAGS",
    "--xla_backend_optimization_level=0 --xla_cpu_use_fusion_emitters=false --xla_disable_hlo_passes=constant_folding",
)
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")

from ranvier.frontends.hlo.rules import RULES
from tests.fuzz import campaign
from tests.fuzz.generate import generate
from tests.fuzz.judge import STAGES, Unjudgeable, judge


def fuzz(args):
    coverage, kinds, unjudged, streak = Counter(), Counter(), 0, 0
    for done, (seed, outcome, reached) in enumerate(campaign.outcomes(args.seed, args.count, args.stage), 1):
        coverage += reached
        if isinstance(outcome, Unjudgeable):
            unjudged += 1
            print(f"seed {seed} cannot be judged: {outcome}", flush=True)
        elif outcome:
            kinds[outcome.kind], streak = kinds[outcome.kind] + 1, 0
            print(f"seed {seed}: {outcome.kind}", flush=True)
            store(seed, outcome.kind, kinds[outcome.kind] <= args.shrink, args)
        else:
            streak += 1
        if done % 500 == 0:
            print(f"{done} graphs, {kinds.total()} failed", flush=True)
    report(coverage)
    print(f"{args.count} graphs: {kinds.total()} failed, {unjudged} could not be judged, the last {streak} passed")
    for kind, count in kinds.most_common():
        print(f"  {count:5} {kind}")
    return bool(kinds)


def store(seed, kind, shrink, args):
    text, options = generate(seed), campaign.options_for(seed)
    if shrink:
        text = campaign.isolated(campaign.shrink, text, options, args.stage, kind, otherwise=text)
    args.finds.mkdir(parents=True, exist_ok=True)
    (args.finds / f"seed_{seed}.hlo").write_text(campaign.stored(text, options))


def report(coverage):
    for group, title in ("op", "ops"), ("schedule", "schedules"), ("with", "conditions"):
        counts = {key.split(" ", 1)[1]: count for key, count in sorted(coverage.items()) if key.split()[0] == group}
        print(f"{title}, in how many graphs: {', '.join(f'{name} {count}' for name, count in counts.items())}")
    print(f"supported ops never reached: {', '.join(name for name in sorted(RULES) if not coverage[f'op {name}'])}")


def replay(args):
    failed = False
    for path in args.replay:
        text, options = campaign.replayed(path)
        if find := judge(text, options, args.stage):
            failed = True
            first = next(stage for stage in STAGES if stage == args.stage or judge(text, options, stage))
            print(f"{path}: fails from stage `{first}`: {find.kind}\n{find.detail}")
    return failed


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m tests.fuzz", description=__doc__)
    parser.add_argument("replay", nargs="*", type=Path, help="stored finds to run again, instead of new graphs")
    parser.add_argument("--seed", type=int, default=0, help="the first graph's seed")
    parser.add_argument("--count", type=int, default=10_000)
    parser.add_argument("--stage", choices=STAGES, default="package", help="stop there, and interpret the graph")
    parser.add_argument("--shrink", type=int, default=3, help="how many finds of each kind to shrink")
    parser.add_argument("--finds", type=Path, default=Path("build/fuzz"), help="where to store them")
    arguments = parser.parse_args()
    sys.exit(replay(arguments) if arguments.replay else fuzz(arguments))
