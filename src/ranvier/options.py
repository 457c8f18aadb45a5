"""What the user asked of one compilation."""

from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class Options:
    target: str = "trn2"
    lnc: int = 1
    auto_cast: str = "none"
    auto_cast_type: str = "bf16"
    keep_fp32: tuple[str, ...] = ()
    """Layers, by module path or source name, that auto-cast leaves alone."""
    native_int64: bool = False
    optlevel: int = 2
    max_instructions: int = 100_000
