"""What the front end supports, for `ranvier list-operators` and the docs."""

from ranvier.frontends.hlo.rules import CUSTOM_CALLS, RULES


def operators() -> list[str]:
    """The supported operators, as `XlaBuilder` spells them."""
    return sorted({name for rule in RULES.values() for name in rule.builder_names})


def operator_table() -> str:
    rows = [f"| `{opcode}` | {', '.join(rule.builder_names)} | {rule.note} |" for opcode, rule in sorted(RULES.items())]
    return "\n".join(["| HLO | XlaBuilder | Notes |", "|---|---|---|", *rows])


def custom_call_table() -> str:
    rows = [f"| `{target}` | {rule.note} |" for target, rule in sorted(CUSTOM_CALLS.items())]
    return "\n".join(["| Target | Meaning |", "|---|---|", *rows])
