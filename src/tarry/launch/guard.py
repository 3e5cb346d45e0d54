"""A program that outlives a supervisor, however that ends, to kill the processes it leaves.

Each line of its input is a process group: positive when it starts, and negative once it is gone.
The input ends when the supervisor does. It runs as a plain script, with no import of Tarry.
"""

import os
import signal
import sys
from contextlib import suppress


def main() -> None:
    groups: set[int] = set()
    for group in map(int, sys.stdin):
        if group > 0:
            groups.add(group)
        else:
            groups.discard(-group)
    for group in groups:
        with suppress(OSError):
            os.killpg(group, signal.SIGKILL)


if __name__ == "__main__":
    main()
