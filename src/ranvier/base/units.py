"""Quantities as people read them."""


def size(count: float) -> str:
    for unit in ("bytes", "KiB", "MiB"):
        if count < 1024:
            return f"{count:.4g} {unit}"
        count /= 1024
    return f"{count:.4g} GiB"


def duration(ns: float) -> str:
    for unit, scale in ("s", 1e9), ("ms", 1e6), ("us", 1e3):
        if ns >= scale:
            return f"{ns / scale:.4g} {unit}"
    return f"{ns:.0f} ns"


def share(part: float, whole: float) -> str:
    return f"{part / whole if whole else 0:.0%}"


def counted(number: int, noun: str, plural: str = "") -> str:
    return f"{number:,} {noun if number == 1 else plural or noun + 's'}"
