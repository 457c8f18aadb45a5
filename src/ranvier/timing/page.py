"""A profile as one self-contained HTML page. It has no scripts, and every name from the model is escaped."""

from html import escape

from ranvier.base.units import duration, share, size
from ranvier.timing import charts
from ranvier.timing.engines import ENGINES
from ranvier.timing.launch import LaunchTime
from ranvier.timing.summary import Profile

_ROWS_SHOWN = 15
_TIMELINES = 24
_TIMELINES_OPEN = 3

_STYLE = """
:root { color-scheme: light dark; --faint: #8883; --soft: light-dark(#555, #aaa); }
body { font: 15px/1.45 system-ui, sans-serif; max-width: 1000px; margin: 2rem auto; padding: 0 1rem; }
h1 { font-size: 1.6rem; margin-bottom: 0; overflow-wrap: anywhere; }
h2 { font-size: 1.15rem; margin: 2.2rem 0 .3rem; }
p, th, dt { color: var(--soft); }
p { margin: .3rem 0 .7rem; }
dl { display: flex; flex-wrap: wrap; gap: 1rem 3rem; }
dd { margin: 0; font-size: 1.5rem; font-weight: 600; }
.scroll { overflow-x: auto; }
table { border-collapse: collapse; width: 100%; font-variant-numeric: tabular-nums; }
th, td { text-align: left; padding: .2rem .8rem .2rem 0; border-bottom: 1px solid var(--faint); }
th { font-weight: 500; white-space: nowrap; }
td.name { overflow-wrap: anywhere; min-width: 8rem; }
.number { text-align: right; white-space: nowrap; }
td.bar { width: 12%; min-width: 4rem; }
td.bar div { height: .8rem; min-width: 1px; background: var(--colour); }
.key::before { content: "\\25A0 "; color: var(--colour); }
.key { margin-right: 1rem; white-space: nowrap; }
summary { cursor: pointer; margin: .5rem 0; overflow-wrap: anywhere; }
svg { width: 100%; overflow: visible; }
svg text { font-size: 12px; fill: var(--soft); }
svg line { stroke: var(--faint); }
svg path, svg rect, svg circle { fill: var(--colour); }
svg circle { fill-opacity: .6; stroke: var(--colour); }
svg .call { stroke: Canvas; fill-opacity: .6; }
svg .roof { fill: none; stroke: CanvasText; stroke-width: 1.5; }
.tensor { --colour: #0072b2; } .vector { --colour: #009e73; } .scalar { --colour: #e69f00; }
.gpsimd { --colour: #cc79a7; } .sync { --colour: #56b4e9; } .dma { --colour: #d55e00; }
.sbuf, .layer { --colour: #888; } .row { --colour: #8882; }
"""


def render(profile: Profile, title: str) -> str:
    """The profile must have been made with `timeline=True`."""
    notes = "".join(f"<p>Note: {escape(note)}</p>" for note in profile.notes)
    key = "".join(f'<span class="key {engine}">{engine}</span>' for engine in ENGINES)
    return f"""<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<title>{escape(title)}: modelled profile</title>
<style>{_STYLE}</style>
<h1>{escape(title)}</h1>
<p>For {profile.chip}. Every time on this page is modelled; none was measured on a device.</p>
{_headline(profile)}{notes}{_advice(profile)}
<h2>Engines</h2>
<p>They run at the same time. GpSimd, Sync or Scalar issues each transfer, and the DMA engines carry it out.</p>
{_engines(profile)}
<h2>Kernels</h2>
{_kernels(profile)}
{_layers(profile)}
<h2>Roofline</h2>
<p>One circle for each kernel with matmuls, sized by its time and coloured by its busiest engine: {key}</p>
{charts.roofline(profile)}
<h2>Timeline and SBUF use</h2>
<p>The launches that take longest. Height shows how busy an engine is; the figure at the right is its average, and for
SBUF the peak. Tiles take what room there is, so a full SBUF means that loads are running ahead.</p>
{_timelines(profile)}
</html>
"""


def _headline(profile: Profile) -> str:
    figures = {
        "Modelled latency": duration(profile.latency_ns),
        "Busiest engine": profile.work.limiting_engine,
        "HBM traffic": size(profile.hbm_bytes),
        f"Launches, which take {duration(profile.launch_overhead_ns)}": f"{profile.launch_count:,}",
        "Instructions": f"{profile.work.instructions:,}",
    }
    if host := profile.host:
        figures[f"Host traffic of {size(host.input_bytes + host.output_bytes)} adds"] = duration(host.time_ns)
    if profile.work.collective_ns:
        figures["Collectives"] = duration(profile.work.collective_ns)
    return "<dl>" + "".join(f"<div><dt>{name}</dt><dd>{value}</dd></div>" for name, value in figures.items()) + "</dl>"


def _advice(profile: Profile) -> str:
    items = "".join(f"<li>{escape(line)}" for line in profile.advice)
    return f"<h2>What would help most</h2><ul>{items}</ul>" if items else ""


def _engines(profile: Profile) -> str:
    rows = [_name(engine) + _time(busy, profile, engine) for engine, busy in profile.engine_busy_ns.items()]
    return _table("<th>Engine" + _time_heads("Modelled busy time"), rows)


def _kernels(profile: Profile) -> str:
    rows = [
        _name(kernel.name)
        + _number(f"{kernel.calls:,}")
        + _time(kernel.work.time_ns, profile, kernel.work.limiting_engine)
        + f"<td>{kernel.work.bound}<td>{kernel.work.limiting_engine} {kernel.work.busy_share:.0%}"
        + f"<td>{kernel.work.waited_for}"
        + _number(size(kernel.work.hbm_bytes))
        + _name(kernel.caption)
        for kernel in profile.kernels
    ]
    heads = f"<th>Kernel<th class=number>Calls{_time_heads('Modelled time')}<th>Bound by<th>Busiest engine"
    return _table(f"{heads}<th>It waits for<th class=number>HBM<th>Ops", rows)


def _layers(profile: Profile) -> str:
    if not any(profile.layer_ns):
        return ""
    rows = [_name(layer or "(none)") + _time(time, profile, "layer") for layer, time in profile.layer_ns.items()]
    about = "<p>A kernel's time is divided equally among the layers that its ops come from.</p>"
    return "<h2>Source layers</h2>" + about + _table("<th>Layer" + _time_heads("Modelled time"), rows)


def _timelines(profile: Profile) -> str:
    launches: dict[int, tuple[LaunchTime, int]] = {}
    for launch, times, _ in profile.runs:
        if launch.work.time_ns:
            launches[id(launch)] = launch, times + launches.get(id(launch), (launch, 0))[1]
    longest = sorted(launches.values(), key=lambda entry: -entry[0].work.time_ns * entry[1])[:_TIMELINES]
    return "".join(
        f"<details{' open' if rank < _TIMELINES_OPEN else ''}>"
        f"<summary>{escape(launch.name)}: {times:,} &times; {duration(launch.work.time_ns)}, modelled</summary>"
        f"{charts.timeline(launch, profile.target.sbuf_bytes)}</details>"
        for rank, (launch, times) in enumerate(longest)
    )


def _table(heads: str, rows: list[str]) -> str:
    def whole(rows: list[str]) -> str:
        return f"<div class=scroll><table><tr>{heads}{''.join(f'<tr>{row}' for row in rows)}</table></div>"

    rest = rows[_ROWS_SHOWN:]
    more = f"<details><summary>{len(rest)} more</summary>{whole(rest)}</details>" if rest else ""
    return whole(rows[:_ROWS_SHOWN]) + more


def _time_heads(name: str) -> str:
    return f"<th class=number>{name}<th class=number>Share<th>"


def _time(ns: float, profile: Profile, style: str) -> str:
    part = share(ns, profile.latency_ns)
    return _number(duration(ns)) + _number(part) + f'<td class=bar><div class="{style}" style="width:{part}"></div>'


def _name(text: str) -> str:
    return f"<td class=name>{escape(text)}"


def _number(text: str) -> str:
    return f"<td class=number>{text}"
