import pytest


@pytest.fixture(autouse=True)
def own_snapshots(monkeypatch, tmp_path_factory):
    folder = tmp_path_factory.getbasetemp() / "snapshots"
    for module in ("snapshots", "images"):
        monkeypatch.setattr(f"swe_events.rollout.workspace.{module}.snapshots_folder", lambda: folder)
