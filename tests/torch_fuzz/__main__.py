"""Traces random PyTorch programs, runs them on the simulator, and compares several calls with eager's."""

import argparse
import faulthandler
import gc
import os
import sys
from collections import Counter
from pathlib import Path

import torch

from tests.torch_fuzz.generate import generate
from tests.torch_fuzz.judge import FLAGS, flags_for, judge, shrunk


def fuzz(args):
    verdicts = Counter()
    args.finds.mkdir(parents=True, exist_ok=True)
    for seed in range(args.seed, args.seed + args.count):
        program, flags = generate(seed), flags_for(seed)
        (args.finds / "running.txt").write_text(program.text)  # In case the process dies.
        outcome = judge(program.text, flags)
        verdicts[outcome.verdict] += 1
        if outcome.is_fault:
            program = shrunk(program, flags, outcome.verdict)
            (args.finds / f"seed_{seed}.txt").write_text(program.text)
            print(f"seed {seed}, {flags}: {outcome.verdict}\n{program.text}{judge(program.text, flags).detail}\n")
        elif outcome.verdict != "right":
            print(f"seed {seed}: {outcome.verdict}: {outcome.detail.splitlines()[0]}")
        if verdicts.total() % 250 == 0 or verdicts.total() == args.count:
            counts = ", ".join(f"{verdicts[name]} {name}" for name in ("right", "refused", "wrong", "crash", "invalid"))
            print(f"{verdicts.total()} programs: {counts}")
        sys.stdout.flush()
    (args.finds / "running.txt").unlink()
    return bool(verdicts["wrong"] or verdicts["crash"])


def replay(args):
    faults = 0
    for path in args.replay:
        outcomes = ((flags, judge(path.read_text(), flags)) for flags in FLAGS)
        for flags, outcome in outcomes:
            if outcome.verdict != "right":
                print(f"{path}, {flags}: {outcome.verdict}\n{outcome.detail}")
                faults += outcome.is_fault
                break
    return bool(faults)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m tests.torch_fuzz", description=__doc__)
    parser.add_argument("replay", nargs="*", type=Path, help="stored finds to run again, instead of new programs")
    parser.add_argument("--seed", type=int, default=0, help="the first program's seed")
    parser.add_argument("--count", type=int, default=5000)
    parser.add_argument("--finds", type=Path, default=Path("build/torch_fuzz"), help="where to store them")
    arguments = parser.parse_args()
    os.environ.update(RANVIER_DEVICE="sim", RANVIER_CAUTIOUS="1")
    faulthandler.enable()
    torch.set_printoptions(threshold=40)
    gc.freeze()  # Each full collection would otherwise walk all of PyTorch.
    sys.exit(replay(arguments) if arguments.replay else fuzz(arguments))
