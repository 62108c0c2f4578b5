"""Each package imports only from those before it."""

import ast
import inspect

import pytest

import calibnet
from tests.helpers import ROOT

PACKAGES = [
    "geometry", "formats", "recordings", "simulation", "motion", "matching", "adjustment",
    "preprocessing", "estimation", "validation", "calibration", "monitoring", "output",
    "evaluation", "training", "api", "cli",
]  # fmt: skip
RESTRICTED_IMPORTS = {"output": ["geometry", "formats"], "adjustment": ["geometry"]}


@pytest.mark.parametrize("package", [name for name in PACKAGES if name != "api"])
def test_imports_flow_one_way(package):
    imported = set()
    files = list((ROOT / "calibnet" / package).rglob("*.py"))
    for node in (node for path in files for node in ast.walk(ast.parse(path.read_bytes()))):
        if isinstance(node, ast.Import | ast.ImportFrom):
            assert not getattr(node, "level", 0), "imports are absolute"
            parent = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            paths = [f"{parent}{alias.name}.".split(".") for alias in node.names]
            imported |= {path[1] for path in paths if path[0] == "calibnet"}
    allowed = RESTRICTED_IMPORTS.get(package, PACKAGES[: PACKAGES.index(package)])
    assert files
    assert imported & set(PACKAGES) <= {package, *allowed}


def test_every_public_name_loads():
    assert all(getattr(calibnet, name).__name__ == name for name in calibnet.__all__)


def test_every_public_function_tells_its_signature():
    public = (getattr(calibnet, name) for name in calibnet.__all__)
    assert all(inspect.signature(item).parameters for item in public if inspect.isfunction(item))
