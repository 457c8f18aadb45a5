"""Compiles damaged copies of an HLO proto under caps on memory and time, and prints each that is not refused cleanly.

python -m tests.support.mutate MODEL.pb COUNT [FIRST_SEED]
"""

import random
import resource
import signal
import sys
import warnings

import ranvier
from ranvier.frontends.hlo.loading import load

MEMORY_BYTES = 4 * 2**30
CPU_SECONDS = 20
NUMBERS = (-1, 0, 1, 2, 3, 7, 129, 2**16 + 1, 2**31 - 1, 2**31, 2**40, 2**63 - 1, -(2**63))
WORDS = ("", "add", "reduce", "while", "call", "tuple", "broadcast", "dot", "select", "LT", '"""\nraise X', "é\0")


class TookTooLong(BaseException):
    pass


def places(message):
    """Each list, and each field that holds a number or text, anywhere in the message."""
    for field, value in message.ListFields():
        if field.is_repeated:
            yield value, None
        if field.message_type is None:
            yield from ((value, index) for index in range(min(len(value), 8))) if field.is_repeated else ()
            yield from () if field.is_repeated else [(message, field.name)]
        elif field.name not in ("metadata", "layout", "stack_frame_index"):
            for part in value if field.is_repeated else [value]:
                yield from places(part)


def change_a_field(module, rng):
    holder, key = rng.choice(list(places(module)))
    if key is None:
        del holder[rng.randrange(len(holder))]
        return
    old = holder[key] if isinstance(key, int) else getattr(holder, key)
    if isinstance(old, str):
        new = rng.choice(WORDS)
    else:
        new = old[: len(old) // 2] if isinstance(old, bytes) else rng.choice([*NUMBERS, old + 1, old - 1])
    try:
        holder.__setitem__(key, new) if isinstance(key, int) else setattr(holder, key, new)
    except (ValueError, TypeError):  # The number does not fit this field.
        change_a_field(module, rng)


def mutant(path, seed):
    rng, module = random.Random(seed), load(path).proto
    if seed % 4:
        for _ in range(rng.choice([1, 1, 2])):
            change_a_field(module, rng)
        return module.SerializeToString()
    data = bytearray(module.SerializeToString())
    for _ in range(rng.choice([1, 3, 10])):
        data[rng.randrange(len(data))] = rng.randrange(256)
    return bytes(data[: rng.choice([len(data), len(data), rng.randrange(len(data))])])


def give_up(*_):
    raise TookTooLong


def main(path, count, first=0):
    resource.setrlimit(resource.RLIMIT_AS, (MEMORY_BYTES, MEMORY_BYTES))
    signal.signal(signal.SIGPROF, give_up)
    warnings.simplefilter("ignore")
    refused = 0
    for seed in range(int(first), int(first) + int(count)):
        signal.setitimer(signal.ITIMER_PROF, CPU_SECONDS)
        try:
            package = ranvier.compile(mutant(path, seed), cache=False)
            compile(package.source, "kernels.py", "exec")
        except ranvier.InputError:
            refused += 1
        except (Exception, TookTooLong) as error:
            print(f"seed {seed}: {type(error).__name__}: {str(error)[:300]!r}", file=sys.stderr)
    print(refused)


if __name__ == "__main__":
    main(*sys.argv[1:])
