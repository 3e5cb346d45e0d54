import json
import socket

from tarry.launch import hub
from tarry.launch.link import PROTOCOL
from tarry.launch.referee import STALLED
from tests.support.launching import PATIENCE, wait_until


def test_host_0_hears_who_is_missing_even_if_its_own_greeting_is_late(monkeypatch):
    readings = []

    def clock():
        readings.append(100 + len(readings))
        return readings[-1]

    monkeypatch.setattr(hub, "Clock", lambda: clock)
    ours, theirs = socket.socketpair()
    thread = hub.Hub(2, 1, socket.create_server(("127.0.0.1", 0)))
    thread.admit(theirs)
    thread.start()
    wait_until(lambda: len(readings) > 2 or not thread.is_alive())
    assert thread.is_alive()
    hello = {"kind": "hello", "protocol": PROTOCOL, "host": 0, "hosts": 2, "processes": 1}
    ours.settimeout(PATIENCE)
    with ours, ours.makefile("rb") as lines:
        ours.sendall(json.dumps(hello).encode() + b"\n")
        last = json.loads(list(lines)[-1])
    assert (last["status"], last["reason"]) == (STALLED, "host 1 did not join within 1 s")
