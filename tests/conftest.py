import ctypes
import gc
import os
import secrets
import shutil

import pytest
from anyio.from_thread import start_blocking_portal
from hypothesis import settings

from swe_events.config import load_config
from swe_events.runs.broker import start_broker

os.environ["AWS_EC2_METADATA_DISABLED"] = "true"
os.environ["SGLANG_ADMIN_API_KEY"] = "test-key"
os.environ["OMP_NUM_THREADS"] = "1"

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=60)
settings.load_profile("seeded")

INTEGRATION_FOLDERS = {"agents", "contract", "doctor", "e2e", "infra", "sft"}
INTEGRATION_FILES = {"archive", "cheating", "curation", "eval", "grading", "making", "sandbox", "workspace"}
INTEGRATION_FILES |= {"nodes", "patches", "pool", "routes", "security"}


def needs_services(item):
    is_listed = (
        item.path.parent.name in INTEGRATION_FOLDERS or item.path.stem.removeprefix("test_") in INTEGRATION_FILES
    )
    return is_listed or {"kafka", "s3_port", "image"} & set(item.fixturenames)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """A file stays on one worker. The heavy ones share theirs, so no two overlap, and start first, as they are long."""
    items.sort(key=lambda item: not item.get_closest_marker("heavy"))
    for item in items:
        if needs_services(item):
            item.add_marker(pytest.mark.integration)
        if "image" in item.fixturenames:
            item.add_marker(pytest.mark.podman)
        item.add_marker(pytest.mark.xdist_group("heavy" if item.get_closest_marker("heavy") else item.path.stem))


@pytest.fixture(scope="module", autouse=True)
def give_memory_back():
    """glibc would keep over a gigabyte of freed tensors until the worker ends."""
    yield
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)


@pytest.fixture(scope="session")
def anyio_backend():
    return "asyncio"


@pytest.fixture(scope="session")
def kafka(tmp_path_factory):
    """The address of a real broker, shared by all tests. Each run has its own topics."""
    starting = start_broker(tmp_path_factory.mktemp("broker"), None, print)
    with start_blocking_portal() as portal, portal.wrap_async_context_manager(starting) as broker:
        yield broker.address


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    from tests.tiny import make_model

    return make_model(tmp_path_factory.mktemp("tiny"))


@pytest.fixture(scope="session")
def other_model(tmp_path_factory):
    """The same shapes, with other weights."""
    from tests.tiny import make_model

    return make_model(tmp_path_factory.mktemp("other"), seed=1, warm_up_steps=0)


@pytest.fixture(scope="session")
def tiny_mixture(tmp_path_factory):
    from tests.tiny import make_model

    return make_model(tmp_path_factory.mktemp("mixture"), family="qwen3_moe")


@pytest.fixture(scope="session")
def tiny_tasks(tmp_path_factory):
    from tests.tiny import write_tasks

    return write_tasks(tmp_path_factory.mktemp("tasks") / "tasks.jsonl")


@pytest.fixture
def make_config(tmp_path):
    """Makes configs that share one store in this test's folder."""
    common = [f"store.url={tmp_path / 'store'}", f"trainer.local_dir={tmp_path / 'disk'}", "model.device=cpu"]
    return lambda *overrides: load_config(None, [*common, *overrides])


@pytest.fixture
def make_kafka_config(make_config, kafka):
    name = f"test-{secrets.token_hex(4)}"
    common = [f"kafka.bootstrap_servers={kafka}", f"name={name}", "kafka.task_partitions=2"]
    return lambda *overrides: make_config(*common, *overrides)


@pytest.fixture(scope="session")
def s3_port():
    from tests.seaweed import s3_server

    with s3_server() as port:
        yield port


@pytest.fixture(scope="session")
def image():
    """The name of an image in a Podman store of the tests' own."""
    from tests.podman import import_image, own_podman

    if not (os.getuid() and shutil.which("podman")) and "REQUIRE_PODMAN" not in os.environ:
        pytest.skip("it needs Podman and an ordinary user; see .ci/run")
    with own_podman() as folder:
        yield import_image(folder)


@pytest.fixture
def on_s3(s3_port):
    """The overrides that put a store under a new prefix of a real S3 server."""
    return [f"store.url=s3://runs/{secrets.token_hex(4)}/run", f"store.endpoint_url=http://127.0.0.1:{s3_port}"]
