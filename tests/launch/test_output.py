import os

from tarry.launch.output import Pump, Stream


def test_every_line_has_its_rank_however_they_interleave(tmp_path):
    with open(tmp_path / "out", "wb") as file:
        stream = Stream(file.fileno(), print)
        for rank, text in [(0, b"a\r\nb"), (0, b"c"), (1, b"1%\r2%\r"), (0, b"d\n\n"), (1, b"e")]:
            stream.put(b"[%d] " % rank, text)
        stream.end_line()
    expected = b"[0] a\r\n[0] bc\n[1] 1%\r[1] 2%\r[0] d\n[0] \n[1] e\n"
    assert (tmp_path / "out").read_bytes() == expected


def test_a_pipe_that_is_held_open_is_emptied_and_left(tmp_path):
    source, sink = os.pipe()
    with open(tmp_path / "out", "wb") as file, open(sink, "wb", buffering=0) as daemon:
        pump = Pump(os.fdopen(source, "rb"), "[0] ", Stream(file.fileno(), print))
        daemon.write(b"one\ntwo")
        pump.finish()
    assert (tmp_path / "out").read_bytes() == b"[0] one\n[0] two"
