"""The import rules cannot see a private name that is reached through `ty`."""

import ast
import pathlib

import pytest

import tarry as ty

PUBLIC = {"ty": ty, "ty.random": ty.random, "ty.linalg": ty.linalg, "ty.fft": ty.fft}


@pytest.mark.parametrize("package", ["nn", "optim", "models"])
def test_only_public_names_are_used(package):
    used = {
        (ast.unparse(node.value), node.attr)
        for path in (pathlib.Path(ty.__file__).parent / package).rglob("*.py")
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8")))
        if isinstance(node, ast.Attribute) and ast.unparse(node.value) in PUBLIC
    }
    private = {
        f"{module}.{name}" for module, name in used if name not in PUBLIC[module].__all__
    } - PUBLIC.keys()
    assert used and not private
