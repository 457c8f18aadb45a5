"""Picks options for a seed, shrinks what fails, and stores it as a file that replays."""

import json
import random
from dataclasses import asdict

from jaxlib import xla_client

from ranvier.frontends.hlo import loading
from ranvier.options import Options
from ranvier.reduce import reduce
from tests.fuzz.judge import Unjudgeable, judge


def options_for(seed):
    chooser = random.Random(-1 - seed)
    target, lnc = chooser.choice((("trn1", 1), ("inf2", 1), ("trn2", 1), ("trn2", 1), ("trn2", 2), ("trn2", 2)))
    return Options(
        target=target,
        lnc=lnc,
        native_int64=target == "trn2" and chooser.random() < 0.4,
        optlevel=chooser.choice((1, 2, 2, 2, 3)),
        max_instructions=chooser.choice((1000, 1000, 2000, 100_000)),
    )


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
    return text, Options(**json.loads(header.removeprefix("//")))
