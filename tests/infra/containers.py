"""A container's command as a local process, with only its world replaced: addresses, names and mount points.

Each container or pod has a loopback address of its own, so ports stay as they are written.
"""

import os
import random
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import httpx
import psutil

from tests.harness import wait_until
from tests.infra.tools import image_environment

OUTSIDE = {
    "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}",
    "AWS_EC2_METADATA_DISABLED": "true",
    "GLOO_SOCKET_IFNAME": "lo",
    "OMP_NUM_THREADS": "1",
}
PLAIN_HTTP = httpx.Client(trust_env=False, headers={"connection": "close"}, timeout=30)


class Network:
    def __init__(self, folder):
        self.folder, self.containers = folder, []
        self._subnet = "127.{}.{}".format(*random.SystemRandom().sample(range(10, 250), 2))
        self._addresses = {}
        # Not under `folder`: sockets are made in volumes, and a socket's path holds 107 characters.
        self._volumes = tempfile.TemporaryDirectory(ignore_cleanup_errors=True)

    def address_of(self, host):
        return self._addresses.setdefault(host, f"{self._subnet}.{len(self._addresses) + 1}")

    def volume(self, name):
        (folder := Path(self._volumes.name, name)).mkdir(parents=True, exist_ok=True)
        return folder

    def wait_until(self, condition):
        """Fails at once, with its log, if a container does."""

        def holds():
            for each in self.containers:
                assert not each.exit_code or each.was_stopped, f"{each.name} failed:\n{each.log.read_text()[-3000:]}"
            return condition() or time.sleep(0.25)  # A probe may be a process.

        wait_until(holds, 240)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for container in self.containers:
            container.kill()
        self._volumes.cleanup()


class Container:
    def __init__(self, network, name, aliases):
        """`aliases` says what each host name and address in its files stands for here."""
        self.name, self.was_stopped = name, False
        self.folder = network.folder / name
        self.log = self.folder / "log"
        self.folder.mkdir(parents=True)
        self._own_tmp = network.volume(f"own-tmp/{name}")
        self._aliases, self._mounts, self._copies, self._process = aliases, {}, [], None
        network.containers.append(self)

    def mount(self, inside, folder):
        self._mounts[inside] = folder

    def mount_copy(self, inside, source):
        """For configs, which name addresses and paths too."""
        self._mounts[inside] = copy = self.folder / "mounts" / inside.strip("/")
        copy.parent.mkdir(parents=True, exist_ok=True)
        shutil.copytree(source, copy) if source.is_dir() else shutil.copy(source, copy)
        self._copies += copy.rglob("*.toml") if source.is_dir() else [copy]

    def localise(self, text):
        words = self._aliases | {inside: str(outside) for inside, outside in self._mounts.items()}
        hosts = [re.escape(name) + (r"(?![\w.])" if "." in name else r"(?=:\d)") for name in self._aliases]
        paths = [re.escape(inside) + r"(?![\w-])" for inside in self._mounts]
        pattern = rf"(?<![\w.-])(?:{'|'.join(hosts + paths)})"
        return re.sub(pattern, lambda match: words[match[0]], text)

    def environment(self, given):
        """Nothing comes from the test's own, so a secret that the files do not pass on is missing."""
        inside = {key: self.localise(value) for key, value in (image_environment() | given).items()}
        home = inside["HOME"] if inside["HOME"] != image_environment()["HOME"] else str(self.folder)
        return inside | OUTSIDE | {"HOME": home, "TMPDIR": str(self._mounts.get("/tmp", self._own_tmp))}

    def start(self, command, environment):
        while self._copies:
            (file := self._copies.pop()).write_text(self.localise(file.read_text()))
        self._environment = self.environment(environment)
        # Paths of the test's own are given as such.
        self._command = [word if isinstance(word, Path) else self.localise(word) for word in command]
        return self.restart()

    def restart(self):
        with self.log.open("ab") as log:
            options = {"env": self._environment, "cwd": self._environment["HOME"], "start_new_session": True}
            self._process = subprocess.Popen(self._command, stdin=subprocess.DEVNULL, stdout=log, stderr=log, **options)
        self.was_stopped = False
        return self

    def execute(self, *command):
        """Like `exec` into a container."""
        words = list(map(self.localise, command))
        return subprocess.run(words, env=self._environment, capture_output=True, text=True, timeout=120)

    @property
    def exit_code(self):
        return self._process and self._process.poll()

    def ask_to_stop(self):
        if not self.was_stopped:
            self._process.terminate()
        self.was_stopped = True

    def stop(self, grace_s):
        """Raises if it would have had to be killed."""
        self.ask_to_stop()
        return self._process.wait(grace_s)

    def kill(self):
        if self.exit_code is None and self._process:
            with suppress(psutil.Error):  # `torchrun` gives its ranks sessions of their own.
                for child in psutil.Process(self._process.pid).children(recursive=True):
                    child.kill()
            self._process.send_signal(signal.SIGKILL)
            self._process.wait()
