"""Shows that NVIDIA's own compiler accepts the sources that the emulator runs."""

import hashlib
import os
import re

from tarry.backends.cuda.nvrtc import compile_source, flags, version
from tests.support.gpu.building import CACHE

ARCHITECTURE = 90
CHECKS_ALL = os.environ.get("TARRY_TEST_NVRTC") == "all"

_BUILT_IN = re.compile(r"\b(__\w+\(|atomic|asm\b)(?<!__launch_bounds__\()")
_NUMBER = re.compile(r"\b\d[\w.]*([+-]\d+f?)?|(?<=[a-z])\d+\b(?<!int8)(?<!t16)(?<!t32)(?<!t64)")
_NAME = re.compile(r"\b[a-z]\w*")
_REPEATS = re.compile(r"([^,({]+,)\1+")


def check(sources):
    """Compile each source to machine code for sm_90, unless that has been done before."""
    for source in sources:
        if not (stamp := _stamp(source)).exists():
            compile_source(source, ARCHITECTURE)
            stamp.parent.mkdir(parents=True, exist_ok=True)
            stamp.touch()


def check_new_constructs(sources):
    """NVRTC takes four times as long as g++, so it gets only sources with a new form of line."""
    for source in sorted(sources, key=len, reverse=True):
        new = [each for each in map(_stamp, forms_in(source)) if not each.exists()]
        if new or CHECKS_ALL:
            check([source])
        for stamp in new:
            stamp.touch()


def forms_in(source):
    """Each line without its numbers and names. A call of a built-in keeps its name and types."""
    lines = {line.strip() for line in _NUMBER.sub("", source).splitlines()}
    forms = (line if _BUILT_IN.search(line) else _NAME.sub("x", line) for line in lines)
    return {_REPEATS.sub(r"\1", form) for form in forms if "__global__" not in form}


def _stamp(text):
    given = f"{version()} {flags(ARCHITECTURE)} {text}"
    return CACHE / "accepted" / hashlib.sha256(given.encode()).hexdigest()
