"""Confine the calling process irreversibly with rlimits, Landlock and seccomp. None of them needs privileges.

`fork_server.py`, which forks a child for each program to run, imports this file outside our package, so only the
standard library is available.
"""

import ctypes
import errno
import fcntl
import functools
import os
import resource
import signal
import struct
from typing import Any

REPORT_FD = 3
"""The descriptor on which a confined process writes its result. The seccomp filter forbids closing it."""

_libc = ctypes.CDLL(None, use_errno=True)

# System call numbers on (x86_64, aarch64). Anything else is refused: sockets, processes, threads,
# signals to others, mounts, tracing, and changes to a file's owner, mode or times.
# fmt: off
_ALLOWED = {
    "read": (0, 63), "write": (1, 64), "open": (2, None), "stat": (4, None), "fstat": (5, 80),
    "lstat": (6, None), "poll": (7, None), "lseek": (8, 62), "mmap": (9, 222), "mprotect": (10, 226),
    "munmap": (11, 215), "brk": (12, 214), "rt_sigaction": (13, 134), "rt_sigprocmask": (14, 135),
    "rt_sigreturn": (15, 139), "pread64": (17, 67), "pwrite64": (18, 68), "readv": (19, 65),
    "writev": (20, 66), "access": (21, None), "select": (23, None), "sched_yield": (24, 124),
    "mremap": (25, 216), "madvise": (28, 233), "dup": (32, 23), "nanosleep": (35, 101),
    "alarm": (37, None), "setitimer": (38, 103), "getpid": (39, 172), "exit": (60, 93),
    "uname": (63, 160), "ftruncate": (77, 46), "getcwd": (79, 17), "rename": (82, None),
    "unlink": (87, None), "readlink": (89, None), "gettimeofday": (96, 169), "getrusage": (98, 165),
    "times": (100, 153), "getuid": (102, 174), "getgid": (104, 176), "geteuid": (107, 175),
    "getegid": (108, 177), "sigaltstack": (131, 132), "gettid": (186, 178), "futex": (202, 98),
    "sched_getaffinity": (204, 123), "getdents64": (217, 61), "restart_syscall": (219, 128),
    "clock_gettime": (228, 113), "clock_getres": (229, 114), "clock_nanosleep": (230, 115),
    "exit_group": (231, 94), "openat": (257, 56), "newfstatat": (262, 79), "unlinkat": (263, 35),
    "renameat": (264, 38), "readlinkat": (267, 78), "faccessat": (269, 48), "pselect6": (270, 72),
    "ppoll": (271, 73), "getrandom": (318, 278), "statx": (332, 291),
}
# fmt: on
_CLOSE = (3, 57)
_FCNTL = (72, 25)
_IOCTL = (16, 29)
_AUDIT_ARCH = (0xC000003E, 0xC00000B7)
_MACHINES = ("x86_64", "aarch64")

# Options of prctl(2).
_PR_SET_PDEATHSIG = 1
_PR_SET_DUMPABLE = 4
_PR_SET_SECCOMP = 22
_PR_SET_NO_NEW_PRIVS = 38

# Landlock's system call numbers.
_LANDLOCK_CREATE = 444
_LANDLOCK_ADD_RULE = 445
_LANDLOCK_RESTRICT = 446

# Landlock's file access rights.
_WRITE_FILE = 1 << 1
_READ_FILE = 1 << 2
_READ_DIR = 1 << 3
_REMOVE_FILE = 1 << 5
_MAKE_FILE = 1 << 8
_TRUNCATE = 1 << 14
_EVERY_RIGHT = (1 << 15) - 1
_LANDLOCK_WITH_TRUNCATE = 3  # The first ABI version that can deny truncation.


def prepare(work: str, readable: list[str]) -> int | None:
    """Do the setup that children inherit, once, in the fork server.

    `work` is the folder that children may write to, and `readable` lists the other paths that they may read.
    Returns the descriptor of the Landlock ruleset to pass to `confine`, or None if `readable` is empty.
    """
    _call(_libc.prctl, _PR_SET_DUMPABLE, 0, 0, 0, 0)
    _call(_libc.prctl, _PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0)
    _filter_arguments()
    return _file_rules(work, readable) if readable else None


def _lower_limit(kind: int, soft: int, hard: int) -> None:
    """Set a resource limit, but not above the inherited one, which only a privileged process could raise."""
    _, inherited = resource.getrlimit(kind)
    most = hard if inherited == resource.RLIM_INFINITY else min(hard, inherited)
    resource.setrlimit(kind, (min(soft, most), most))


def confine(file_rules: int | None, first_unused: int, cpu_s: int, memory_bytes: int, file_bytes: int) -> None:
    """Apply the file rules, resource limits and system call filter, and close the descriptors from `first_unused`."""
    _call(_libc.prctl, _PR_SET_PDEATHSIG, signal.SIGKILL, 0, 0, 0)
    if file_rules is not None:
        _call(_libc.syscall, _LANDLOCK_RESTRICT, file_rules, 0)
    os.closerange(first_unused, 256)
    _lower_limit(resource.RLIMIT_CPU, cpu_s, cpu_s + 1)
    _lower_limit(resource.RLIMIT_AS, memory_bytes, memory_bytes)
    _lower_limit(resource.RLIMIT_FSIZE, file_bytes, file_bytes)
    _lower_limit(resource.RLIMIT_NOFILE, 32, 32)
    _call(_libc.capset, struct.pack("Ii", 0x20080522, 0), bytes(24))  # Drop all capabilities, even as root.
    _call(_libc.prctl, _PR_SET_SECCOMP, 2, _filter_arguments()[0], 0, 0)


@functools.cache
def _filter_arguments() -> tuple[bytes, object]:
    """The seccomp filter as a `struct sock_fprog`, and the buffer that the struct points to, which must stay alive."""
    instructions = _system_call_filter()
    program = ctypes.create_string_buffer(instructions)
    return struct.pack("HP", len(instructions) // 8, ctypes.addressof(program)), program


def _file_rules(work: str, readable: list[str]) -> int:
    """Build a Landlock ruleset that allows reading `readable` and writing plain files in `work`."""
    if _libc.syscall(_LANDLOCK_CREATE, None, ctypes.c_long(0), 1) < _LANDLOCK_WITH_TRUNCATE:
        raise OSError("this kernel has no Landlock, or one that cannot stop truncation")
    rules = _call(_libc.syscall, _LANDLOCK_CREATE, struct.pack("Q", _EVERY_RIGHT), 8, 0)
    rights = {path: _READ_FILE | (_READ_DIR * os.path.isdir(path)) for path in readable if os.path.exists(path)}
    rights[os.devnull] = _READ_FILE | _WRITE_FILE | _TRUNCATE
    rights[work] = _READ_FILE | _READ_DIR | _WRITE_FILE | _TRUNCATE | _MAKE_FILE | _REMOVE_FILE
    for path, allowed in rights.items():
        target = os.open(path, os.O_PATH)
        _call(_libc.syscall, _LANDLOCK_ADD_RULE, rules, 1, struct.pack("=Qi", allowed, target), 0)
        os.close(target)
    return fcntl.fcntl(rules, fcntl.F_DUPFD, 64)  # Move it to 64 or above: a child reuses low descriptors for pipes.


def _system_call_filter() -> bytes:
    """Build the seccomp filter, a classic BPF program over `struct seccomp_data`."""
    if os.uname().machine not in _MACHINES:
        raise OSError(f"no system call filter is known for {os.uname().machine}")
    column = _MACHINES.index(os.uname().machine)

    def instruction(code: int, operand: int, skip_if_true: int = 0, skip_if_false: int = 0) -> bytes:
        return struct.pack("HBBI", code, skip_if_true, skip_if_false, operand)

    def when(value: int, *body: bytes) -> bytes:
        return instruction(0x15, value, 0, len(b"".join(body)) // 8) + b"".join(body)

    def fail(code: int) -> bytes:
        return instruction(0x06, 0x00050000 | code)

    allow = instruction(0x06, 0x7FFF0000)
    refuse = fail(errno.EPERM)
    load_call = instruction(0x20, 0)
    load_arch = instruction(0x20, 4)
    load_first_argument = instruction(0x20, 16)
    load_second_argument = instruction(0x20, 24)
    allowed_calls = [numbers[column] for numbers in _ALLOWED.values()]
    # Allow only these fcntl commands: others could make the kernel signal a process outside the sandbox.
    harmless = (fcntl.F_GETFD, fcntl.F_SETFD, fcntl.F_GETFL, fcntl.F_DUPFD_CLOEXEC)
    return b"".join(
        [
            load_arch,
            instruction(0x15, _AUDIT_ARCH[column], 1, 0),
            refuse,
            load_call,
            *(when(number, allow) for number in allowed_calls if number is not None),
            when(_CLOSE[column], load_first_argument, when(REPORT_FD, refuse), allow),
            when(_FCNTL[column], load_second_argument, *(when(command, allow) for command in harmless), refuse),
            when(_IOCTL[column], fail(errno.ENOTTY)),
            refuse,
        ]
    )


def _call(function: Any, *arguments: int | bytes) -> int:
    """Call a libc function, and raise `OSError` if it fails."""
    result: int = function(*(ctypes.c_long(word) if isinstance(word, int) else word for word in arguments))
    if result < 0:
        raise OSError(f"{function.__name__} {arguments[0]!r}: {os.strerror(ctypes.get_errno())}")
    return result
