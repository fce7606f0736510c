"""Runs inside a sandbox with no network: open a listener for each allowed address, then start a program.

    netns_init.py SOCKET ADDRESSES PROGRAM [ARGUMENT ...]

The listeners are on the sandbox's loopback device. They are passed over the Unix socket SOCKET to the worker outside,
which forwards their connections (see `port_forwarding.py`). Only the standard library is available.
"""

import ctypes
import fcntl
import json
import os
import signal
import socket
import struct
import sys

_SIOCSIFADDR, _SIOCSIFNETMASK = 0x8916, 0x891C
_CAPABILITIES_V3 = 0x20080522
_CAP_NET_ADMIN = 12


def open_listener(number: int, ip: str, port: int) -> socket.socket:
    """Listen on `ip` and `port`. A non-loopback `ip` is first added to the loopback device, as alias `lo:<number>`."""
    if not ip.startswith("127.") and ip != "::1":
        with socket.socket() as control:
            for request, value in ((_SIOCSIFADDR, ip), (_SIOCSIFNETMASK, "255.255.255.255")):
                alias = struct.pack("16sHH4s16x", b"lo:%d" % number, socket.AF_INET, 0, socket.inet_aton(value))
                fcntl.ioctl(control, request, alias)
    return socket.create_server((ip, port), family=socket.AF_INET6 if ip == "::1" else socket.AF_INET, backlog=128)


def drop_network_admin() -> None:
    """Give up that capability. The sandbox forbids new privileges, so no later program regains it."""
    libc = ctypes.CDLL(None)
    header = struct.pack("Ii", _CAPABILITIES_V3, 0)
    sets = (ctypes.c_uint32 * 6)()  # Effective, permitted and inheritable, for the low and then the high 32.
    failed = libc.capget(header, sets)
    for index in range(3):
        sets[index] &= ~(1 << _CAP_NET_ADMIN)
    if failed or libc.capset(header, sets):
        sys.exit("cannot drop a capability")


def main(path: str, addresses: str, *program: str) -> None:
    """Open the listeners, give up control of the network, send them to the worker, and exec the program."""
    listeners = [open_listener(number, ip, port) for number, (ip, port) in enumerate(json.loads(addresses))]
    drop_network_admin()
    with socket.socket(socket.AF_UNIX) as worker:
        worker.connect(path)
        socket.send_fds(worker, [b"+"], [listener.fileno() for listener in listeners])
        worker.recv(1)
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # Restore SIGPIPE for the program, since Python ignores it.
    os.execvp(program[0], program)


if __name__ == "__main__":
    main(*sys.argv[1:])
