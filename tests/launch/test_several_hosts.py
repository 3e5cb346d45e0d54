"""Launchers that meet over loopback, as those of several hosts would."""

import signal
import socket

import pytest

from tests.support.launching import free_port, wait_until

pytestmark = pytest.mark.slow

WAITING = """
    print("ready", os.getpid())
    while True:
        processes.exchange("a step", None)
        time.sleep(0.1)
"""


def test_hosts_join_in_any_order_and_strangers_change_nothing(launcher):
    port = free_port()
    script = launcher.script("\nprint(processes.exchange('a test', rank), ty.process_count())")
    first = launcher.host(0, port, script, hosts=3)
    wait_until(lambda: "waiting for the other hosts" in first.err)
    for text in (b"GET / HTTP/1.1\r\n\r\n", b"[1]\n", b'{"kind": "hello"}\n', b"x" * 5000, b""):
        with socket.create_connection(("127.0.0.1", port)) as stranger:
            stranger.sendall(text)
    assert "host 0 was given --hosts 3" in launcher.host(1, port, script).end(1).err
    twins = [launcher.host(2, port, script, hosts=3) for _ in range(2)]
    wait_until(lambda: any(twin.process.poll() is not None for twin in twins))
    last, refused = sorted(twins, key=lambda twin: twin.process.poll() is not None)
    assert "already joined with --host-rank 2" in refused.end(1).err
    middle = launcher.host(1, port, "-n", 2, script, hosts=3)
    for job, rank in ((first, 0), (middle, 1), (middle, 2), (last, 3)):
        assert job.end().lines(rank) == ["[0, 1, 2, 3] 4"]


def started(launcher, *arguments):
    port, script = free_port(), launcher.script(WAITING)
    jobs = [launcher.host(rank, port, *arguments, script) for rank in (1, 0)][::-1]
    for job in jobs:
        job.wait_for("ready")
    return jobs


@pytest.mark.parametrize("victim", [0, 1])
def test_a_host_that_dies_stops_the_other(launcher, victim):
    jobs = started(launcher)
    jobs[victim].process.kill()
    jobs[victim].end(-signal.SIGKILL)
    message = f"lost the connection to host {victim}, which runs rank {victim}"
    assert message in jobs[1 - victim].end(1).err


def test_stopping_one_launcher_stops_the_other(launcher):
    jobs = started(launcher)
    jobs[1].process.terminate()
    jobs[1].end(143)
    assert "host 1, which runs rank 1, gave up: stopped by SIGTERM" in jobs[0].end(143).err


def test_a_host_that_never_comes_is_named(launcher):
    script = launcher.script(WAITING)
    first, second = (launcher.host(rank, free_port(), "--timeout", 1, script) for rank in (0, 1))
    assert "host 1 did not join within 1 s" in first.end(124).err
    assert "could not reach host 0 at 127.0.0.1" in second.end(1).err
