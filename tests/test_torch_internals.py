"""warpnorm leans on torch's private names in one package only."""

import ast
import re
from pathlib import Path

import warpnorm

PACKAGE = Path(warpnorm.__file__).parent
PYTHONS_OWN = {"_getframe", "_replace", "_asdict", "_fields"}


def private_names(tree):
    """Those that the code reads or imports, and those that it defines."""
    used, defined = set(), set()
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute) and "ops.warpnorm" not in ast.unparse(node):
            (defined if isinstance(node.ctx, ast.Store) else used).add(node.attr)
        elif isinstance(node, (ast.FunctionDef, ast.ClassDef)):
            defined.add(node.name)
        elif isinstance(node, ast.AnnAssign) and isinstance(node.target, ast.Name):
            defined.add(node.target.id)
        elif isinstance(node, (ast.Import, ast.ImportFrom)):
            words = re.findall(r"\w+", re.sub(r" as \w+", "", ast.unparse(node)))
            used.update(words if words[1] == "torch" else ())
    return {name for name in used if re.match("_[a-zA-Z]", name)}, defined


def test_only_one_package_uses_torchs_private_names():
    found = {
        str(path.relative_to(PACKAGE)): private_names(ast.parse(path.read_text()))
        for path in PACKAGE.rglob("*.py")
    }
    assert "_schema" in found["_torch_internals/ops.py"][0]
    found = {
        name: names for name, names in found.items() if not name.startswith("_torch_internals/")
    }
    own = PYTHONS_OWN.union(["_warpnorm"], *(defined for _, defined in found.values()))
    assert {name: used - own for name, (used, _) in found.items() if used - own} == {}
