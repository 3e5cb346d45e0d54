"""Tarry as a user gets it: built, installed elsewhere, and run where there is no C compiler."""

import os
import shutil
import subprocess
import sys
import venv
import zipfile
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow

CHECKOUT = Path(__file__).resolve().parents[1]
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def run(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, timeout=900, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    # `build` makes the wheel from the source distribution, so this tests both.
    folder = tmp_path_factory.mktemp("dist")
    run(sys.executable, "-m", "build", "--outdir", folder, CHECKOUT)
    (path,) = folder.glob("*.whl")
    return path


def test_the_wheel_is_pure_python_typed_and_whole(wheel):
    assert wheel.name.endswith("-py3-none-any.whl")
    with zipfile.ZipFile(wheel) as archive:
        packed = {name for name in archive.namelist() if ".dist-info/" not in name}
    source = CHECKOUT / "src"
    modules = {path.relative_to(source).as_posix() for path in source.rglob("*.py")}
    assert packed == modules | {"tarry/py.typed"}


@pytest.fixture(params=["wheel", "git"])
def url(request):
    if request.param == "wheel":
        return request.getfixturevalue("wheel").as_uri()
    # pip clones, so this installs the last commit and not the working tree.
    # The pip that comes with Python 3.11 refuses such a URL without a host.
    return CHECKOUT.as_uri().replace("file://", "git+file://localhost", 1)


def test_an_installed_copy_generates_text_without_a_c_compiler(url, tmp_path):
    home, cache = tmp_path / "environment", tmp_path / "cache"
    venv.create(home, with_pip=True, symlinks=True)
    programs = home / "bin"
    (programs / "git").symlink_to(shutil.which("git"))
    inherited = {
        name: value
        for name, value in os.environ.items()
        if not name.startswith(("PYTHON", "TARRY_")) and name not in ("CC", "CXX")
    }
    environment = inherited | {
        "PATH": str(programs),
        "TARRY_CACHE_DIR": str(cache),
        "HF_HUB_DISABLE_TELEMETRY": "1",
    }

    def user_runs(*command):
        return run(*command, cwd=tmp_path, env=environment)

    user_runs("python", "-m", "pip", "install", f"tarry[models] @ {url}")
    location = user_runs("python", "-c", "import tarry; print(tarry.__file__)").stdout.strip()
    assert Path(location).is_relative_to(home)

    question = "What is the capital of France?"
    answer = user_runs("tarry", "generate", MODEL, question, "--max-tokens", "16")
    assert "Paris" in answer.stdout
    assert any(path.is_file() for path in cache.rglob("*")), "no machine code was generated"
