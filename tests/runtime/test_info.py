import tarry as ty
from tarry.runtime.disk_cache import DiskCache
from tarry.runtime.info import describe


def test_reports_the_settings_and_the_cache_in_use(tmp_path, monkeypatch):
    monkeypatch.setenv("TARRY_CACHE_DIR", str(tmp_path))
    for key in ("aa01", "bb02"):
        DiskCache(tmp_path).put(key, bytes(1 << 18))
    with ty.options(threads=3):
        facts = describe()
    assert (facts["threads"], facts["cache folder"]) == ("3", str(tmp_path))
    assert facts["cache size"] == "0.5 of 256 MiB, 2 kernels"
