"""Where an op came from. Every field is the user's text and must never become code or markup."""

from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class Source:
    name: str = ""
    """The op's name in its own format, such as `dot.17`."""
    module: str = ""
    """The layer's path, such as `encoder.layer.3.output`."""
    file: str = ""
    line: int = 0

    def __str__(self) -> str:
        place = ", ".join(filter(None, (self.module, f"{self.file}:{self.line}" if self.file else "")))
        return f"{self.name} ({place})" if place else self.name
