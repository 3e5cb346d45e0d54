from tarry.cli import main
from tarry.runtime.disk_cache import DiskCache


def test_it_shows_and_clears_only_the_kernels(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("TARRY_CACHE_DIR", str(tmp_path))
    DiskCache(tmp_path).put("ab" * 32, b"code")
    (tmp_path / "notes.txt").write_text("mine")
    for arguments, text in (([], "files   1"), (["clear"], "removed 1 file"), ([], "files   0")):
        assert main(["cache", *arguments]) == 0
        assert text in capsys.readouterr().out
    assert (tmp_path / "notes.txt").exists()
