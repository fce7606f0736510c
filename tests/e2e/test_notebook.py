"""The example notebook, in a real kernel, on a tiny model that says a number with or without other words."""

import nbformat
import pytest
from nbclient import NotebookClient

from schemas.generate import ROOT
from tests.talker import make_talker

CHECKS = """
import pytest

grades = api.grade("sums.csv", {"1+2": "3", "1+3": "It is 4", "1+4": "?"}, settings=settings)
assert [each.reward for each in grades] == [1, 0.5, 0]
assert baseline.tasks == 81 and list(baseline.pass_at_k) == [1, 2, 4]
assert episodes.to_pandas()["step"].value_counts().to_dict() == dict.fromkeys(range(1, STEPS + 1), 32)
assert comparison.config_differences == {"steps": (1, STEPS), "trainer.learning_rate": (0, LEARNING_RATE)}
bare = comparison.runs[1].curves["reward_part/bare"]
assert bare[1] < 0.8 and bare[STEPS] > 0.9 and comparison.held_out.tasks == 21

with pytest.raises(api.RunError, match='unknown config key "trainer.rate"'):
    api.start("runs/bad", settings={"trainer.rate": 1})
with api.start("runs/trained", steps=10_000) as resumed:
    assert next(step for step in resumed.watch() if step.step > STEPS) and api.Run("runs/trained").is_running
    assert resumed.status()["step"] > STEPS
assert not api.Run("runs/trained").is_running
"""


@pytest.mark.heavy
def test_notebook_goes_from_a_csv_to_a_comparison(tmp_path):
    model = make_talker(tmp_path / "model", [["10"], ["It is", " 10"]])
    notebook = nbformat.read(ROOT / "examples" / "first-experiment.ipynb", as_version=4)
    notebook.cells[1].source = f"MODEL, STEPS, LEARNING_RATE = {str(model)!r}, 8, 3e-3"
    notebook.cells.append(nbformat.v4.new_code_cell(CHECKS))
    NotebookClient(notebook, timeout=300, resources={"metadata": {"path": tmp_path}}).execute()
    printed = "".join(output.get("text", "") for cell in notebook.cells for output in cell.get("outputs", ()))
    assert [line.split()[0] for line in printed.splitlines()] == ["Writing", *"12345678"]
