"""`python -m tarry`, the same as the `tarry` command."""

import sys

from tarry.cli import main

if __name__ == "__main__":
    sys.exit(main())
