"""What the contract suite needs from the network. Run as a module, it fetches all that ahead of time."""

import tarfile
import tomllib
import zipfile

from schemas.generate import ROOT
from swe_events.files import cache_folder, whole_or_absent, write_text
from swe_events.stack.conda import CONDA_FORGE
from swe_events.stack.downloads import downloader
from swe_events.stack.jars import kafka_jars
from swe_events.stack.java import find_java

ETCD_PACKAGE = "linux-64/etcd-3.4.16-ha8f183a_0.tar.bz2"
ETCD_SHA256 = "0ecaf7feef2caa0eb0d9f7fb5054c40a54d269167020ec870f8697617361e8a4"


def sglang_types():
    """A folder with the two modules that define SGLang's requests, from the wheel that the lock file pins."""
    packages = tomllib.loads((ROOT / "uv.lock").read_text())["package"]
    [sglang] = [each for each in packages if each["name"] == "sglang"]
    module = cache_folder() / f"sglang-{sglang['version']}" / "api_types.py"
    if not module.exists():
        base, _, name = sglang["wheels"][0]["url"].rpartition("/")
        with downloader(base, "check the network") as download:
            download(name, sglang["wheels"][0]["hash"].removeprefix("sha256:"), wheel := module.with_name(name))
        write_text(
            module.with_name("io_struct.py"), zipfile.ZipFile(wheel).read("sglang/srt/managers/io_struct.py").decode()
        )
        write_text(module, zipfile.ZipFile(wheel).read("sglang/api/v1/api_types.py").decode())
        wheel.unlink()
    return module.parent


def etcd():
    if not (program := cache_folder() / "etcd-3.4.16" / "etcd").exists():
        with downloader(CONDA_FORGE, "check the network") as download:
            download(ETCD_PACKAGE, ETCD_SHA256, package := program.with_name("package.tar.bz2"))
        with tarfile.open(package) as files, whole_or_absent(program) as scratch:
            scratch.write_bytes(files.extractfile("bin/etcd").read())
            scratch.chmod(0o755)
    return program


if __name__ == "__main__":
    etcd()
    sglang_types()
    kafka_jars(None, print)
    find_java(print)
