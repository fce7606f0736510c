"""`extends`, by which a deployment's addresses go over a run's own config."""

import pytest

from swe_events.config import load_config
from swe_events.errors import RunError


def test_keys_go_over_the_extended_files_and_paths_start_where_they_are_written(tmp_path):
    (mine := tmp_path / "mine").mkdir()
    (mine / "config.toml").write_text('seed = 1\nsteps = 2\n[tasks]\nfile = "t.jsonl"\nreward = "own:score"\n')
    (tmp_path / "site.toml").write_text('extends = "mine/config.toml"\nsteps = 3\nname = "a"\ntasks.rules = "r.toml"\n')
    config = load_config(tmp_path / "site.toml", ["name=b"])
    assert (config.seed, config.steps, config.name) == (1, 3, "b")
    assert (config.tasks.file, config.tasks.import_path) == (mine / "t.jsonl", mine)
    assert config.tasks.rules == tmp_path / "r.toml"


@pytest.mark.parametrize(
    ("value", "cause"),
    [('"a.toml"', "extends itself"), ('"b.toml"', "extends itself"), ('"c.toml"', "cannot read"), ("3", "write it as")],
)
def test_bad_extends_is_refused(tmp_path, value, cause):
    (tmp_path / "a.toml").write_text(f"extends = {value}")
    (tmp_path / "b.toml").write_text('extends = "a.toml"')
    with pytest.raises(RunError, match=cause):
        load_config(tmp_path / "a.toml")
