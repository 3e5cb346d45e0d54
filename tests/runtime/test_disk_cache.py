import hashlib
import os
from concurrent.futures import ThreadPoolExecutor

import pytest

from tarry.runtime.disk_cache import DiskCache, default_folder

posix = pytest.mark.skipif(os.name != "posix", reason="needs POSIX permissions")


def key(number):
    return hashlib.sha256(str(number).encode()).hexdigest()


def files(folder):
    return [path for path in folder.rglob("*") if path.is_file()]


def test_round_trip_between_instances(tmp_path):
    assert DiskCache(tmp_path / "new").get(key(1)) is None
    DiskCache(tmp_path / "new").put(key(1), b"code")
    assert DiskCache(tmp_path / "new").get(key(1)) == b"code"
    assert DiskCache(tmp_path / "new").usage() == (1, 36)


def test_the_folder_follows_the_environment(tmp_path, monkeypatch):
    monkeypatch.setenv("TARRY_CACHE_DIR", str(tmp_path))
    assert default_folder() == tmp_path
    monkeypatch.delenv("TARRY_CACHE_DIR")
    assert "tarry" in default_folder().parts


@pytest.mark.parametrize(
    "damage",
    [lambda b: b[: len(b) // 2], lambda b: b"", lambda b: b + b"x", lambda b: b[:-1] + b"?"],
)
def test_a_damaged_entry_is_a_miss_and_can_be_replaced(tmp_path, damage):
    cache = DiskCache(tmp_path)
    cache.put(key(1), b"code" * 100)
    (path,) = files(tmp_path)
    path.write_bytes(damage(path.read_bytes()))
    assert cache.get(key(1)) is None
    cache.put(key(1), b"again")
    assert cache.get(key(1)) == b"again"


def test_an_entry_under_another_name_is_a_miss(tmp_path):
    cache = DiskCache(tmp_path)
    cache.put("aa01", b"code")
    (path,) = files(tmp_path)
    path.rename(path.with_name("aa02"))
    assert cache.get("aa02") is None


def test_a_folder_that_cannot_be_made(tmp_path):
    (tmp_path / "file").touch()
    cache = DiskCache(tmp_path / "file" / "cache")
    cache.put(key(1), b"code")
    assert (cache.get(key(1)), cache.usage()) == (None, (0, 0))


def test_a_read_only_folder_still_gives_hits(tmp_path, monkeypatch):
    def refuse(*arguments):
        raise PermissionError

    cache = DiskCache(tmp_path)
    cache.put(key(1), b"code")
    # Permissions do not bind root, who often runs the tests in a container.
    monkeypatch.setattr(os, "utime", refuse)
    monkeypatch.setattr(os, "replace", refuse)
    cache.put(key(2), b"more")
    assert (cache.get(key(1)), cache.get(key(2)), len(files(tmp_path))) == (b"code", None, 1)


@posix
def test_entries_are_private_and_one_that_others_could_write_is_a_miss(tmp_path):
    cache = DiskCache(tmp_path / "cache")
    cache.put(key(1), b"code")
    assert not any(path.stat().st_mode & 0o077 for path in tmp_path.rglob("*"))
    files(tmp_path)[0].chmod(0o666)
    assert cache.get(key(1)) is None


def test_the_size_is_limited(tmp_path):
    cache = DiskCache(tmp_path, limit=256 * 300)
    for number in range(1000):
        cache.put(key(number), bytes(100))
    cache.put(key(-1), bytes(1000))
    assert 256 * 132 < cache.usage()[1] <= 256 * 300
    assert cache.get(key(999)) == bytes(100)


def test_the_number_of_small_entries_is_limited(tmp_path, monkeypatch):
    monkeypatch.setattr("tarry.runtime.disk_cache.FILES_PER_SHARD", 4)
    cache = DiskCache(tmp_path)
    for number in range(10):
        cache.put(f"aa{number}", b"key")
    assert (cache.usage()[0], cache.get("aa9")) == (4, b"key")


def test_the_least_recently_used_entry_goes_first(tmp_path):
    cache = DiskCache(tmp_path, limit=256 * 300)
    for name in ("aa01", "aa02"):
        cache.put(name, bytes(100))
    for path in files(tmp_path):
        os.utime(path, (0, int(path.name[-1])))
    cache.get("aa01")
    cache.put("aa03", bytes(100))
    assert sorted(path.name for path in files(tmp_path)) == ["aa01", "aa03"]


def test_racing_writers_never_show_half_an_entry(tmp_path):
    def write_and_read(number):
        cache = DiskCache(tmp_path)
        cache.put(key(0), bytes([number]) * 50_000)
        return cache.get(key(0))

    with ThreadPoolExecutor(4) as pool:
        assert all(len(set(code)) == 1 for code in pool.map(write_and_read, range(40)))
    assert len(files(tmp_path)) == 1
