import anyio
import pytest

from swe_events.config import load_config
from tests.streams.story import saved, tell


@pytest.fixture(scope="session")
def story(kafka, tmp_path_factory):
    """The config file of the run that story.py describes. No test writes to it."""
    folder = tmp_path_factory.mktemp("story")
    settings = [
        "name=story",
        f"kafka.bootstrap_servers={kafka}",
        f"store.url={folder}/store",
        "kafka.task_partitions=2",
    ]
    anyio.run(tell, config := load_config(None, settings))
    return saved(config, folder)
