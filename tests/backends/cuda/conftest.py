from tests.support.gpu.machine import as_if_large, gpu, on_gpu  # noqa: F401
