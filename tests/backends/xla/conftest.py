from tests.support.meshes import on_xla, pytest_collection_finish  # noqa: F401
