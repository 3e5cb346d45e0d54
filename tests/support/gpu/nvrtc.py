"""Shows that NVIDIA's own compiler accepts the sources that the emulator runs."""

import hashlib

from tarry.backends.cuda.nvrtc import compile_source, flags, version
from tests.support.gpu.building import CACHE

ARCHITECTURE = 90


def check(sources):
    """Compile each source to machine code for sm_90, unless that has been done before."""
    (folder := CACHE / "accepted").mkdir(parents=True, exist_ok=True)
    for source in sources:
        given = f"{version()} {flags(ARCHITECTURE)} {source}"
        if not (stamp := folder / hashlib.sha256(given.encode()).hexdigest()).exists():
            compile_source(source, ARCHITECTURE)
            stamp.touch()
