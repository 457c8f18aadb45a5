import ast
import re
from pathlib import Path

from ranvier.cli.explain import catalogue
from tests.support.command import ranvier

ROOT = Path(__file__).parents[2]
TAKES_A_CODE = re.compile(r".*(Error|Doubt|Fault|Origin|Refusal|__init__)")
CODE = re.compile(r"[a-z0-9]+(-[a-z0-9]+)*")


def codes_in(tree):
    for node in ast.walk(tree):
        if isinstance(node, ast.Call) and len(node.args) > 1 and TAKES_A_CODE.fullmatch(ast.unparse(node.func)):
            yield node.args[0]
        elif isinstance(node, ast.FunctionDef):
            named = zip(reversed(node.args.args), reversed(node.args.defaults), strict=False)
            yield from (default for argument, default in named if argument.arg == "code")
        elif isinstance(node, ast.keyword) and node.arg == "code":
            yield node.value


def test_the_catalogue_holds_exactly_the_codes_in_the_source():
    # The verifier's faults name its rules, which reach the user under the one code `verifier`.
    paths = [path for path in (ROOT / "src").rglob("*.py") if "machine" not in path.relative_to(ROOT).parts]
    found = [node for path in paths for node in codes_in(ast.parse(path.read_text()))]
    literals = [node.value for node in found if isinstance(node, ast.Constant) and isinstance(node.value, str)]
    assert {code for code in literals if CODE.fullmatch(code)} == set(catalogue())


def test_the_manual_ends_with_the_catalogue():
    """After changing errors.toml, put what `ranvier explain` prints in the place of the page's last table."""
    assert (ROOT / "docs" / "errors.md").read_text().endswith(ranvier("explain").out)


def test_explain_gives_cause_and_cure():
    status, out, _ = ranvier("explain", "[newer-package]")
    assert status == 0 and "cause:" in out and "Upgrade" in out
    status, _, err = ranvier("explain", "newer-pakage")
    assert status == 1 and "Did you mean newer-package?" in err
