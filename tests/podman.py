"""Rootless Podman with a store of its own, and an image made of this machine's programs."""

import os
import re
import shutil
import subprocess
import sysconfig
import tarfile
import tempfile
from contextlib import contextmanager
from importlib.metadata import distribution
from pathlib import Path

import pytest

from swe_events.tasks.sandbox.pool import PYTHON

IMAGE = "localhost/swe-events-test:1"
PROGRAMS = """sh bash cat chmod chown cmp cp date env find git grep head id ln ls mkdir mkfifo mv patch readlink rm
sed seq setsid sleep sort stat tail tar tee timeout touch tr wc xargs yes""".split()  # noqa: SIM905
HARNESSES_LIBRARIES = ["libdl.so.2", "libgcc_s.so.1", "libpthread.so.0", "librt.so.1", "libstdc++.so.6", "libutil.so.1"]
PACKAGES = ["pytest", "pluggy", "iniconfig", "packaging", "pygments"]
# crun fails where cgroups are in hybrid mode, and a machine without a user session has no systemd to ask.
_SETTINGS = {
    "CONTAINERS_CONF": '[engine]\nruntime = "runc"\ncgroup_manager = "cgroupfs"\nevents_logger = "file"\n',
    "CONTAINERS_STORAGE_CONF": '[storage]\ndriver = "overlay"\nrootless_storage_path = "{folder}/store"\n'
    'graphroot = "{folder}/store"\nrunroot = "{folder}/run"\n',
    "CONTAINERS_REGISTRIES_CONF": '[[registry]]\nlocation = "127.0.0.1"\ninsecure = true\n',
}


def podman(*arguments):
    done = subprocess.run(["podman", *map(str, arguments)], capture_output=True, text=True)
    assert not done.returncode, done.stderr
    return done.stdout


@contextmanager
def own_podman():
    """Points Podman, in this process and its children, at a new store."""
    folder = Path(tempfile.mkdtemp(prefix="podman-"))  # Its sockets need a short path.
    with pytest.MonkeyPatch.context() as patch:
        for name, text in _SETTINGS.items():
            (folder / name).write_text(text.format(folder=folder))
            patch.setenv(name, str(folder / name))
        patch.setenv("XDG_RUNTIME_DIR", str(folder))
        try:
            yield folder
        finally:
            podman("rm", "--all", "--force", "--time=0")
            podman("rmi", "--all", "--force")
            podman("system", "migrate")  # Ends the process that holds its user namespace.
            shutil.rmtree(folder, ignore_errors=True)


def import_image(folder):
    """The image has a shell, git, Python with pytest, a user `agent`, and a project with a history in /testbed."""
    programs = [shutil.which(name, path="/usr/bin:/bin") for name in PROGRAMS]
    library = Path(sysconfig.get_path("stdlib"))
    extensions = library.glob("lib-dynload/*.so")
    linked = subprocess.run(["ldd", *programs, PYTHON, *extensions], capture_output=True, text=True).stdout
    libc = Path(re.search(r"(/\S+/libc\.so\.6) ", linked)[1])
    libraries = [*re.findall(r"\s(/\S+) \(0x", linked), *(str(libc.with_name(name)) for name in HARNESSES_LIBRARIES)]
    own = folder / "own"
    for path, text in {"etc/passwd": "root:x:0:0::/root:/bin/sh\nagent:x:1000:1000::/tmp:/bin/sh\n"}.items():
        (own / path).parent.mkdir(parents=True)
        (own / path).write_text(text)
    history = "git init -q; for word in old a; do echo $word > a.txt; git add .; git commit -qm $word; done"
    links = (
        f"ln -s usr/bin bin; mkdir -p usr/local/bin; ln -s {PYTHON} usr/local/bin/python; cp -P usr/local/bin/python"
    )
    author = {f"GIT_{role}_{part}": "test" for role in ("AUTHOR", "COMMITTER") for part in ("NAME", "EMAIL")}
    script = f"{links} usr/local/bin/python3; mkdir -m 1777 tmp; mkdir root testbed; cd testbed; {history}"
    subprocess.run(script, shell=True, check=True, cwd=own, env=os.environ | author)

    def as_root(member):
        is_needless = re.search(r"/(test|idlelib|site-packages|config-3[^/]*)$|\.opt-\d\.pyc$", member.name)
        return None if is_needless else member.replace(uid=0, gid=0, uname="", gname="", deep=False)

    with tarfile.open(folder / "root.tar", "w") as archive:
        archive.add(own, ".", filter=as_root)
        archive.dereference = True
        for path in {*programs, str(PYTHON), str(library), *libraries}:
            archive.add(path, filter=as_root)
        for file in (file for name in PACKAGES for file in distribution(name).files if ".." not in file.parts):
            archive.add(file.locate(), f"packages/{file}", filter=as_root)
    settings = ["--change=ENV PATH=/usr/local/bin:/usr/bin", "--change=ENV PYTHONPATH=/packages"]
    podman("import", *settings, folder / "root.tar", IMAGE)
    return IMAGE


def leftovers():
    """The containers, and the images saved from them, that Podman has now."""
    containers = podman("ps", "--all", "--format={{.Names}}").split()
    return containers + podman("images", "--quiet", "*swe-events-saved*").split()
