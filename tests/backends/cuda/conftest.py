from tests.support.gpu.machine import gpu  # noqa: F401
