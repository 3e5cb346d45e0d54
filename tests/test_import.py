import subprocess
import sys

import tarry as ty

SCRIPT = """
import sys, tarry as ty
heavy = ("tarry.transforms", "tarry.backends.cpu", "llvmlite", "safetensors", "rich", "jax")
assert not [name for name in sys.modules if name.startswith(heavy)]
assert "grad" in dir(ty) and ty.grad(ty.stop_gradient) and "grad" in vars(ty)
"""


def test_the_import_leaves_the_compiler_and_the_transforms_until_they_are_used():
    subprocess.run([sys.executable, "-c", SCRIPT], check=True)


def test_every_deferred_name_is_public_and_is_where_the_table_says():
    for module, names in ty._DEFERRED.items():
        for name in names:
            assert name in ty.__all__ and getattr(ty, name).__module__ == f"tarry.{module}"
