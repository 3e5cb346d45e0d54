from tests.support.gpu.machine import as_if_large, gpu, on_gpu  # noqa: F401
from tests.support.gpu.watching import watcher  # noqa: F401
