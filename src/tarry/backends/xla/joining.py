"""Joins the processes of `tarry launch` into one JAX job, on the one address each was given.

Left to itself, JAX asks cloud metadata servers which cluster it is in, serves on every interface,
and runs its CPU collectives on whatever the host's name resolves to.
"""

from __future__ import annotations

import atexit
import ctypes
import os
import re
import socket
import zlib
from collections import Counter
from typing import Any

import jax
from jax._src import distributed, xla_bridge
from jaxlib import _jax

from tarry.core import processes
from tarry.core.errors import DeviceError

# The launcher keeps watch, and can say who is at fault. JAX's own limits must not come first.
PATIENCE_SECONDS = 7 * 24 * 3600

_COLLECTIVE = re.compile(
    r"= (.+?) (all-reduce|all-gather|all-to-all|ragged-all-to-all|reduce-scatter"
    r"|collective-permute|collective-broadcast)(?:-start)?\("
)


def join() -> None:
    """Call it once, before JAX has any devices. It does nothing in a process that is alone."""
    if processes.process_count() == 1:
        return
    member = processes.member()
    if xla_bridge.backends_are_initialized() or distributed.is_initialized():
        raise DeviceError(
            "JAX was started before Tarry could join it to the other processes: shard a "
            "tensor before using JAX directly, and leave jax.distributed alone"
        )
    rank = processes.process_rank()
    # A port is chosen only when all are here, which leaves others little time to take it.
    processes.exchange("the first use of XLA", None)
    offer = _free_port(member.address) if rank == 0 else None
    host, port = processes.exchange("the first use of XLA", offer)[0]
    address = f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
    _bypass_proxy(host)
    # That service would swallow the SIGTERM by which the launcher stops a process.
    jax.config.update("jax_enable_preemption_service", False)  # type: ignore[no-untyped-call]
    jax.distributed.initialize(
        coordinator_address=address,
        coordinator_bind_address=address,
        num_processes=processes.process_count(),
        process_id=rank,
        # Each would otherwise claim every GPU of its host.
        local_device_ids=[member.local_rank] if member.local_count > 1 else None,
        cluster_detection_method="deactivate",
        heartbeat_timeout_seconds=PATIENCE_SECONDS,
    )
    atexit.register(_leave, member)
    if jax.config.values["jax_cpu_collectives_implementation"] == "gloo":
        xla_bridge.register_backend_factory(
            "cpu", lambda: _cpu_client(member.address), fail_quietly=False
        )


def _free_port(host: str) -> tuple[str, int]:
    with socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET) as probe:
        probe.bind((host, 0))
        return host, probe.getsockname()[1]


def _bypass_proxy(host: str) -> None:
    """gRPC would send even loopback traffic to a proxy that was set up for downloads."""
    others = os.environ.get("no_grpc_proxy", os.environ.get("no_proxy", ""))  # noqa: SIM112
    os.environ["no_grpc_proxy"] = f"{host},{others}".rstrip(",")  # noqa: SIM112
    jax.config.update("jax_check_proxy_envs", False)  # type: ignore[no-untyped-call]


def _cpu_client(address: str) -> Any:
    # JAX has no setting for this address.
    client = distributed.global_state.client
    return xla_bridge.make_cpu_client(_jax.make_gloo_tcp_collectives(client, hostname=address))


def _leave(member: processes.Member) -> None:
    """Runs just before JAX's exit handler, which waits five minutes for the others and aborts."""
    if not member.leave():
        # They are not coming. Even destroying these would wait for them, so they are leaked.
        state = distributed.global_state
        ctypes.pythonapi.Py_IncRef(ctypes.py_object((state.client, state.service)))
        state.client = state.service = None


def collectives_in(text: str) -> str:
    """A label for a compiled program's communication, from its HLO. Empty if it has none.

    Programs that differ in their labels cannot be run against each other.
    """
    found = _COLLECTIVE.findall(text)
    if not found:
        return ""
    counts = Counter(kind for _, kind in found)
    kinds = " and ".join(f"{count} {kind}" for kind, count in counts.items())
    return f"a computation with {kinds} ({zlib.crc32(repr(found).encode()):08x})"
