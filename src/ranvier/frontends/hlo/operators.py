"""What the front end supports, for `ranvier list-operators`."""

from ranvier.frontends.hlo.rules import RULES


def operators() -> list[str]:
    """The supported operators, as `XlaBuilder` spells them."""
    return sorted({name for rule in RULES.values() for name in rule.builder_names})
