"""The address at which hosts meet. Nothing is ever discovered: it is given, or it is loopback."""

from __future__ import annotations

import ipaddress
import socket
import time
from typing import NamedTuple

from tarry.core.errors import ArgumentError, EvaluationError
from tarry.launch.link import TICK_SECONDS

LOOPBACK = "127.0.0.1"
ATTEMPT_SECONDS = 5.0


class Address(NamedTuple):
    host: str
    port: int

    @staticmethod
    def parse(text: str) -> Address:
        host, _, port = text.rpartition(":")
        is_bracketed = host.startswith("[") and host.endswith("]")
        if not (host and port.isdecimal() and len(port) < 6 and 0 < int(port) < 65536) or (
            ":" in host and not is_bracketed
        ):
            raise ArgumentError(
                "--coordinator is host 0's address and a port from 1 to 65535, such as "
                f"10.0.0.1:7700 or [fd00::1]:7700, not {text!r}"
            )
        return Address(host[1:-1] if is_bracketed else host, int(port))

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


def _resolved(address: Address) -> tuple[socket.AddressFamily, Address]:
    try:
        family, *_, found = socket.getaddrinfo(*address, type=socket.SOCK_STREAM)[0]
    except (OSError, UnicodeError) as error:
        raise ArgumentError(f"cannot find the coordinator {address.host!r}: {error}") from None
    if ipaddress.ip_address(found[0]).is_unspecified:
        raise ArgumentError(
            f"--coordinator {address} would mean every interface: give the one address by which "
            "the other hosts reach host 0"
        )
    return family, Address(str(found[0]), address.port)


def listen(address: Address) -> socket.socket:
    family, resolved = _resolved(address)
    try:
        return socket.create_server(resolved, family=family)
    except OSError as error:
        reason = (error.strerror or "").partition(" (")[0].lower()
        raise ArgumentError(
            f"cannot listen on {address}: {reason}. With --host-rank 0, --coordinator is an "
            "address of this host and a free port"
        ) from None


def connect(address: Address, timeout: float) -> socket.socket:
    """Keeps trying, since hosts start in any order."""
    _, resolved = _resolved(address)
    deadline = time.monotonic() + timeout
    while True:
        try:
            connection = socket.create_connection(resolved, min(timeout, ATTEMPT_SECONDS))
            # With nobody listening, TCP can pick that very port for this end and connect to itself.
            if connection.getsockname() != connection.getpeername():
                return connection
            connection.close()
        except OSError as error:
            if time.monotonic() > deadline:
                reason = (error.strerror or str(error)).lower()
                raise EvaluationError(
                    f"could not reach host 0 at {address} within {timeout:g} s: {reason}"
                ) from None
        time.sleep(TICK_SECONDS)
