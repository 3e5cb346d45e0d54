"""What users see of a program: the log, explanations and profiles."""

import json
import re
import sys
import threading
from html.parser import HTMLParser
from itertools import pairwise

import numpy as np
import pytest

import tarry as ty
from tests.support.counting import arrays


@pytest.fixture(autouse=True)
def _on_the_cpu():
    with ty.options(device="cpu"):
        yield


def tensors(*shapes):
    return map(ty.asarray, arrays(*shapes))


def line():
    return f"test_insight.py:{sys._getframe(1).f_lineno}"


@pytest.mark.usefixtures("cold_backend")
def test_the_log_says_what_differs(monkeypatch, capsys):
    def logged(n, dtype=np.float32, function=ty.exp):
        function(ty.asarray(np.ones(n, dtype)) * 2 + 1).eval()
        return capsys.readouterr().err

    monkeypatch.delenv("TARRY_LOG", raising=False)
    assert logged(40, function=ty.tanh) == ""
    monkeypatch.setenv("TARRY_LOG", "compile")
    program, kernel = logged(64).splitlines()
    assert re.match(
        r"tarry: test_insight.py:\d+: built a program of 1 kernel .*1 compiled", program
    )
    assert re.search(r"exp \(float32\[64\] .* is new: .* has tanh there", program)
    assert "new kernel (multiply, add, exp): loops 64" in kernel
    assert logged(64) == ""
    program, kernel = logged(65).splitlines()
    assert "had the shape (64,)" in program
    assert re.search("loops 65 .* where the nearest cached one has loops 64", kernel)
    assert logged(66) == ""
    assert "has float32 there" in logged(66, np.float64)


def test_explain_shows_lines_loops_threads_and_bytes():
    x, bias = tensors((64, 32, 128), (128,))
    y, place = ty.exp(x + bias), line()
    with ty.options(threads=3):
        text = ty.explain(y)
    assert f"{place}  y, place = ty.exp(x + bias), line()" in text
    assert re.search(r"loops +2048 \(64 x 32 merged\) x 128 \(\d+ lanes\)", text)
    assert re.search(r"threads +3, for \d+ tasks", text)
    assert re.search(r"moves +2.1 MB, for 524,288 floating-point", text)


def test_explain_goes_across_a_host_call():
    (x,) = tensors((5, 5))
    y = ty.linalg.inv(x * 2) + 1
    assert ty.explain(y).startswith("2 kernels, 1 NumPy call")
    assert "on the host" in ty.explain(y, "ir")
    assert ty.explain(y, "html").count("<rect") == 5


def test_explain_a_compiled_function():
    @ty.compile
    def double(x):
        return x + x

    with pytest.raises(ty.ArgumentError, match="call it once"):
        ty.explain(double)
    double(*tensors((100,)))
    assert "return x + x" in ty.explain(double)
    assert "fadd" in ty.explain(double, "llvm")


class Page(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.attributes, self.text = set(), set(), ""
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.attributes.update(name for name, _ in attributes)

    def handle_data(self, data):
        self.text += data


def test_the_page_is_self_contained_and_users_text_stays_text(tmp_path):
    path, names = tmp_path / "<u>é&amp;.py", {"ty": ty}
    path.write_text('y = ty.arange(9) * 2  # <img src="x">\n')
    exec(compile(path.read_text(), str(path), "exec"), names)
    names["y"].name = "</text><script>"
    text = ty.explain(names["y"], "html")
    page = Page(text)
    assert text.isascii()
    assert text == ty.explain(names["y"])._repr_html_()
    assert "svg" in page.tags
    assert not page.tags & {"script", "img", "u", "link"}
    assert not page.attributes & {"src", "href"}
    for written in (path.name, '<img src="x">', "</text><script>"):
        assert written in page.text


def test_a_profile_has_the_lines_of_its_own_calls():
    (x,) = tensors((1000,))
    ty.exp(x).eval()
    with ty.profile() as profile:
        for _ in range(3):
            _, first = ty.exp(x).eval(), line()
        _, second = ty.exp(x[:10]).eval(), line()
        _, second = ty.exp(x).eval(), line()
    rows = {row.lines: (row.calls, row.bytes_moved, row.flops) for row in profile.kernels}
    assert rows[first,] == (3, 24_000, 3000)
    assert rows[second,] == (1, 8000, 1000)
    assert all(row.seconds > 0 for row in profile.kernels)
    assert re.search(f"GB/s +GFLOP/s(.|\n)*{first}: exp", str(profile))


def test_a_profile_of_a_compiled_function_follows_its_sizes(tmp_path):
    product, place = ty.compile(lambda a, b: a @ b), line()
    with ty.profile() as profile:
        for rows in (20, 30, 50):
            product(*tensors((rows, 64), (64, 48)))
    (row,) = profile.kernels
    assert (row.lines, row.calls, row.flops) == ((place,), 3, 2 * 100 * 64 * 48)

    profile.save(tmp_path / "trace.json")
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    assert [(event["ph"], event["name"]) for event in events] == [
        ("X", f"{place} matrix product")
    ] * 3
    assert all(a["ts"] + a["dur"] <= b["ts"] for a, b in pairwise(events))
    with pytest.raises(ty.FileError, match="cannot write"):
        profile.save(tmp_path / "missing" / "trace.json")


def test_a_profile_covers_strips_host_calls_and_empty_kernels():
    q, matrix = tensors((4, 512, 32), (6, 6))
    with ty.profile() as profile:
        (ty.softmax(q @ q.mT) @ q).eval()
        ty.linalg.inv(matrix).eval()
        for n in (7, 9, 0):
            (ty.asarray(np.ones(n, np.int8)) - 1).eval()
    calls = {row.operations: row.calls for row in profile.kernels}
    assert (calls["inv"], calls["subtract"], calls["matrix product"]) == (1, 3, 2)


def test_a_profile_evaluates_nothing_and_sees_only_its_own_thread():
    (x,) = tensors((10,))
    with ty.profile() as profile:
        y = x + 1
        thread = threading.Thread(target=(x * 2).eval)
        thread.start()
        thread.join()
    y.eval()
    assert profile.kernels == []
    assert "tensors are lazy" in str(profile)
