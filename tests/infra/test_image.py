"""What can be known of the Dockerfile without building it."""

import shutil
import subprocess
import tomllib
import zipfile

import pytest

from schemas.generate import ROOT
from tests.infra.tools import INFRA, dockerfile_stages, render_kustomization


@pytest.mark.parametrize("target", ["services", "sglang"])
def test_image_runs_as_the_user_that_pods_ask_for(target):
    [*_, user] = [rest for keyword, rest in dockerfile_stages()[target] if keyword == "USER"]
    for thing in render_kustomization(INFRA / "kubernetes" / "clusters" / "east"):
        if template := thing.get("spec", {}).get("template"):
            assert user == "{runAsUser}:{runAsGroup}".format(**template["spec"]["securityContext"]) != "0:0"


def test_sglang_image_is_of_the_release_that_the_tests_read():
    [pin] = tomllib.loads((ROOT / "pyproject.toml").read_text())["dependency-groups"]["sglang-types"]
    assert ("FROM", f"lmsysorg/sglang:v{pin.split('==')[1].split(';')[0]} AS sglang") in dockerfile_stages()["sglang"]


@pytest.mark.skipif(not shutil.which("uv"), reason="uv is not on PATH")
def test_build_context_holds_all_that_the_wheel_needs(tmp_path):
    context = tmp_path / "context"
    context.mkdir()
    for name in (line[1:] for line in (ROOT / ".dockerignore").read_text().splitlines() if line.startswith("!")):
        if (ROOT / name).is_dir():
            shutil.copytree(ROOT / name, context / name, ignore=shutil.ignore_patterns("__pycache__"))
        else:
            shutil.copy(ROOT / name, context)
    subprocess.run(["uv", "build", "--quiet", "--wheel", "--out-dir", tmp_path, context], check=True)
    names = zipfile.ZipFile(next(tmp_path.glob("*.whl"))).namelist()
    assert {"swe_events/consumers/trainer.py", "swe_events/infra/broker.properties"} <= set(names)
