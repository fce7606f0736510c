"""The worker's side of `netns_init.py`: forward a sandbox's TCP connections to the addresses on its allowlist."""

import ipaddress
import json
import os
import re
import socket
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from pathlib import Path

import anyio
from anyio.abc import ByteStream, SocketListener, SocketStream

from swe_events.errors import RunError
from swe_events.rollout.workspace.folders import CONTROL

MAX_ADDRESSES = 200
MAX_CONNECTIONS = 256


class PortForwarder:
    """Lets a sandbox with no network reach the given `host:port` addresses, and no others.

    Inside the sandbox, each host name resolves to a loopback address of its own.
    """

    def __init__(self, addresses: Sequence[str]) -> None:
        if len(addresses) > MAX_ADDRESSES:
            raise RunError(f"a sandbox can reach at most {MAX_ADDRESSES} addresses; list fewer")
        targets = list(dict.fromkeys(map(_parse, addresses)))
        names = sorted({host for host, _ in targets if not _is_ip(host)} - {"localhost"})
        self._names = {name: f"127.0.1.{number}" for number, name in enumerate(names, 1)} | {"localhost": "127.0.0.1"}
        self._targets = {(self._names.get(host, host), port): (host, port) for host, port in targets}
        self._slots = anyio.Semaphore(MAX_CONNECTIONS)

    def hosts_file(self) -> str:
        """The contents of the sandbox's /etc/hosts."""
        return "".join(f"{ip} {name}\n" for name, ip in self._names.items())

    def netns_init(self, python: str) -> list[str]:
        """The command line that starts `netns_init.py` in the sandbox. Append the program and its arguments."""
        return [python, "-I", "-S", f"{CONTROL}/netns_init.py", f"{CONTROL}/forwarder", json.dumps(list(self._targets))]

    async def serve(self, control: Path) -> None:
        """Receive the sandbox's listeners over a Unix socket in `control`, and forward connections until cancelled."""
        with ExitStack() as stack:
            control_socket = stack.enter_context(socket.socket(socket.AF_UNIX))
            folder = os.open(control, os.O_PATH)
            stack.callback(os.close, folder)
            # Bind through /proc to keep the path short: a Unix socket's path is limited to 107 bytes.
            control_socket.bind(f"/proc/self/fd/{folder}/forwarder")
            (control / "forwarder").chmod(0o666)
            control_socket.listen()
            await anyio.wait_readable(control_socket)
            with control_socket.accept()[0] as netns_init:
                (control / "forwarder").unlink()
                await anyio.wait_readable(netns_init)
                descriptors = socket.recv_fds(netns_init, 1, MAX_ADDRESSES)[1]
                listening_sockets = [socket.socket(fileno=descriptor) for descriptor in descriptors]
                for listening in listening_sockets:
                    stack.enter_context(listening)
            async with anyio.create_task_group() as acceptors:
                for listening, target in zip(listening_sockets, self._targets.values(), strict=False):
                    acceptors.start_soon(self._accept, listening, target)

    async def _accept(self, listening: socket.socket, target: tuple[str, int]) -> None:
        async with await SocketListener.from_socket(listening) as listener, anyio.create_task_group() as connections:
            while True:
                await self._slots.acquire()
                connections.start_soon(self._forward, await listener.accept(), target)

    async def _forward(self, inside: SocketStream, target: tuple[str, int]) -> None:
        try:
            with suppress(OSError):  # If the target is unreachable, just close the sandbox's connection.
                async with inside, await anyio.connect_tcp(*target) as outside, anyio.create_task_group() as pumps:
                    pumps.start_soon(_pump, inside, outside, pumps.cancel_scope)
                    pumps.start_soon(_pump, outside, inside, pumps.cancel_scope)
        finally:
            self._slots.release()


async def _pump(source: ByteStream, sink: ByteStream, both_directions: anyio.CancelScope) -> None:
    """Copy one direction of a connection. An error cancels both directions."""
    try:
        async for data in source:
            await sink.send(data)
        await sink.send_eof()
    except (OSError, anyio.BrokenResourceError, anyio.ClosedResourceError):
        both_directions.cancel()


def _parse(address: str) -> tuple[str, int]:
    found = re.fullmatch(r"(?:\[(::1)\]|([\w.-]+)):(\d{1,5})", address.strip(), re.ASCII)
    if not found or not 0 < int(found[3]) < 65536:
        raise RunError(f'a sandbox cannot be given the address "{address}"; write it as host:port, by name or IPv4')
    host = (found[1] or found[2]).lower()
    return "127.0.0.1" if host == "0.0.0.0" else host, int(found[3])


def _is_ip(host: str) -> bool:
    try:
        ipaddress.ip_address(host)
    except ValueError:
        return False
    return True
