"""A Java runtime for the broker: the machine's own if it is new enough, else conda-forge's OpenJDK."""

import os
import platform
import re
import shutil
import subprocess
import tarfile
import tempfile
import zipfile
from pathlib import Path

import zstandard

from swe_events.errors import RunError
from swe_events.files import cache_folder, whole_or_absent
from swe_events.stack.downloads import Say, downloader, pins

MIN_JAVA = 17
CONDA_FORGE = "https://conda.anaconda.org/conda-forge"
_CURE = f"install Java {MIN_JAVA} or later and put it on PATH"


def find_java(say: Say) -> Path:
    [(package, sha256)] = pins("java.sha256").items()
    home = cache_folder() / Path(package).stem
    ours = home / "lib" / "jvm" / "bin" / "java"
    java_home = os.environ.get("JAVA_HOME")
    for candidate in (java_home and f"{java_home}/bin/java", shutil.which("java"), ours):
        if candidate and _major_version(Path(candidate)) >= MIN_JAVA:
            return Path(candidate)
    if platform.machine() != "x86_64":
        raise RunError(f"Kafka needs Java, and none is pinned for {platform.machine()}; {_CURE}")
    say("Downloading a Java runtime (186 MB, once)")
    with tempfile.TemporaryDirectory() as scratch, downloader(CONDA_FORGE, _CURE) as download:
        download(package, sha256, Path(scratch, "openjdk.conda"))
        if not home.exists():  # Another run may have been quicker.
            _unpack(Path(scratch, "openjdk.conda"), home)
    if _major_version(ours) < MIN_JAVA:
        raise RunError(f"the Java runtime in {home} does not start on this machine; {_CURE}")
    return ours


def _major_version(java: Path) -> int:
    try:
        banner = subprocess.run([java, "-version"], capture_output=True, text=True, timeout=30).stderr
    except (OSError, subprocess.TimeoutExpired):
        return 0
    return int(found[1]) if (found := re.search(r'version "(\d+)', banner)) else 0


def _unpack(package: Path, home: Path) -> None:
    with zipfile.ZipFile(package) as archive, whole_or_absent(home) as scratch:
        [payload] = [name for name in archive.namelist() if name.startswith("pkg-")]
        stream = zstandard.ZstdDecompressor().stream_reader(archive.open(payload))
        with tarfile.open(fileobj=stream, mode="r|") as files:
            for member in files:
                if member.name.startswith("lib/jvm/") and "/jmods/" not in member.name:
                    files.extract(member, scratch, filter="data")
