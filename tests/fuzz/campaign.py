"""Judges seed after seed, shrinks what fails, and stores it as a file that replays."""

import itertools
import json
import multiprocessing
import random
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from contextlib import suppress
from dataclasses import asdict

from jaxlib import xla_client

from ranvier.debug.shrink import reduce
from ranvier.frontends import hlo
from ranvier.frontends.hlo import loading
from ranvier.options import Options
from tests.fuzz.generate import generate
from tests.fuzz.judge import Find, Unjudgeable, draw, judge, reference


def options_for(seed):
    chooser = random.Random(-1 - seed)
    target, lnc = chooser.choice((("trn1", 1), ("inf2", 1), ("trn2", 1), ("trn1", 1), ("trn2", 2), ("trn3", 2)))
    return Options(
        target=target,
        lnc=lnc,
        native_int64=target == "trn2" and chooser.random() < 0.4,
        narrow_float64=True,
        optlevel=chooser.choice((1, 2, 2, 2, 3)),
        max_instructions=chooser.choice((1000, 1000, 2000, 100_000)),
    )


def _worker():
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))


def isolated(function, *arguments, otherwise):
    """XLA's compiler can take the whole process down."""
    with _worker() as worker:
        try:
            return worker.submit(function, *arguments).result()
        except BrokenProcessPool:
            return otherwise


def _outcome(seed, stage):
    options = options_for(seed)
    reached = Counter([f"with {options.target} at lnc {options.lnc}"])
    try:
        return seed, judge(generate(seed), options, stage, reached), reached
    except Unjudgeable as reason:
        return seed, reason, Counter()


def _xla_survives(seed):
    text = generate(seed)
    with suppress(Unjudgeable):
        reference(text, [draw(node, options_for(seed).native_int64) for node in hlo.read(text).graph.parameters])
    return True


def outcomes(first, count, stage):
    """For each seed: the seed, its `Find`, `Unjudgeable` or `None`, and what it covered."""
    seed, stop = first, first + count
    while seed < stop:
        worker = _worker()
        try:
            for outcome in worker.map(_outcome, range(seed, stop), itertools.repeat(stage)):
                yield outcome
                seed += 1
        except BrokenProcessPool:
            ours = isolated(_xla_survives, seed, otherwise=False)
            yield seed, Find("the process died", "") if ours else Unjudgeable("XLA crashes on it"), Counter()
            seed += 1
        finally:
            worker.shutdown(cancel_futures=True)


def _text(module):
    return xla_client.XlaComputation(module.SerializeToString()).as_hlo_text()


def shrink(text, options, stage, kind):
    def fails(module):
        try:
            find = judge(_text(module), options, stage)
        except Unjudgeable:
            return False
        return find is not None and find.kind == kind

    return _text(reduce(loading.load(text).proto, fails))


def stored(text, options):
    changed = {name: value for name, value in asdict(options).items() if value != getattr(Options(), name)}
    return f"// {json.dumps(changed)}\n{text.strip()}\n"


def replayed(path):
    """The text and options of a stored find."""
    header, text = path.read_text().split("\n", 1)
    return text, Options(**{"narrow_float64": True, **json.loads(header.removeprefix("//"))})
