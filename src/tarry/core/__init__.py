"""The vocabulary that every other package shares."""

import time

# Nothing in Tarry is imported earlier, so a source file that is older is the one that is running.
IMPORTED_AT = time.time()
