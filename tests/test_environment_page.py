"""The manual's table of environment variables has those that the code names, and no others of Ranvier's."""

import re
from pathlib import Path

ROOT = Path(__file__).parent.parent
PREFIXED = re.compile(r"""["']((?:RANVIER|NEURON)_[A-Z_]+)["']""")
READ = re.compile(r"""(?:environ(?:\.get\(|\[)|number_in\()["']([A-Z_]+)["']""")


def named_in(folder, pattern):
    return {name for path in (ROOT / folder).rglob("*.py") for name in pattern.findall(path.read_text())}


def test_the_table_is_complete():
    rows = re.findall(r"^\| (`.*?) \|", (ROOT / "docs/environment.md").read_text(), re.MULTILINE)
    listed = set(re.findall(r"[A-Z_0-9]+", " ".join(rows)))
    used = named_in("src", PREFIXED) | named_in("src", READ)
    assert used - listed == {"PATH"}
    in_tools = named_in("tests", PREFIXED) | named_in("benchmarks", PREFIXED)
    ours = {name for name in used | in_tools if name.startswith("RANVIER_")}
    assert ours == {name for name in listed if name.startswith("RANVIER_")}
