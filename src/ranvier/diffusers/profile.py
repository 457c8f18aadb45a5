"""The modelled time of one call of a pipeline."""

from collections.abc import Mapping
from dataclasses import dataclass

from ranvier import timing
from ranvier.base import progress
from ranvier.base.units import duration, share
from ranvier.runtime.package import Package


@dataclass(frozen=True, slots=True)
class PipelineProfile:
    parts: Mapping[str, timing.Profile]
    calls: Mapping[str, int]
    """How often each part runs."""

    @property
    def latency_ns(self) -> float:
        """On the device. The scheduler and the rest of the host's work are left out."""
        return sum(part.latency_ns * self.calls[name] for name, part in self.parts.items())

    def __str__(self) -> str:
        width = max(map(len, ["part", *self.parts]))
        lines = [f"{'part':{width}}  calls       each     in all  share"]
        for name, part in self.parts.items():
            calls, total = self.calls[name], part.latency_ns * self.calls[name]
            times = f"{duration(part.latency_ns):>9}  {duration(total):>9}  {share(total, self.latency_ns):>5}"
            lines.append(f"{name:{width}}  {calls:5}  {times}")
        chips = " and ".join(sorted({part.chip for part in self.parts.values()}))
        heading = f"Modelled time for one call: {duration(self.latency_ns)} on {chips} (not measured on a device)"
        return "\n".join([heading, *lines])


def profile_of(work: Mapping[str, tuple[Package, int]]) -> PipelineProfile:
    with progress.bar("modelling", sum(len(package.program.launches) for package, _ in work.values())) as advance:
        parts = {name: timing.profile(package, advance=advance) for name, (package, _) in work.items()}
    return PipelineProfile(parts, {name: calls for name, (_, calls) in work.items()})
