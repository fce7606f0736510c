"""Each of today's model families, tiny and in its published layout, trained by `swe-events run` and exported.

Results are kept in a file, so a run that was cut off goes on from there.
"""

import argparse
import json
import tempfile
import time
from pathlib import Path

import transformers
from safetensors import safe_open

from tests.families import CURRENT_FAMILIES
from tests.harness import cli, json_lines
from tests.quantised import write_block_fp8
from tests.tiny import make_model, write_tasks

SETTINGS = ["trainer.learning_rate=1e-3", "trainer.batch_groups=4", "model.device=cpu"]


def shapes(folder: Path) -> dict[str, list[int]]:
    files = [safe_open(path, "pt") for path in folder.glob("*.safetensors")]
    return {name: file.get_slice(name).get_shape() for file in files for name in file.keys()}  # noqa: SIM118


def train(family: str, steps: int, scratch: Path) -> str:
    """The family's row of the table."""
    original = make_model(scratch / "model", family=family)
    model = write_block_fp8(original, scratch / "fp8") if family == "kimi_k2" else original
    run = scratch / "run"
    arguments = ["--model", model, "--tasks", write_tasks(scratch / "tasks.jsonl"), "--dir", run, "--steps", steps]
    started = time.monotonic()
    summary = json.loads(cli("run", *arguments, *(f"--set={each}" for each in SETTINGS), "--json").stdout)
    seconds = time.monotonic() - started
    metrics = [step["metrics"] for step in json_lines(cli("tail", run, "steps", "--from-start", "--json").stdout)]
    cli("weights", "export", run, "-o", scratch / "export")
    rerouted = metrics[0]["rerouted_share"]
    cells = [
        f"`{family}`",
        len(metrics),
        f"{summary['before']['pass_rate']:.0%}",
        f"{summary['after']['pass_rate']:.0%}",
        f"{metrics[0]['max_log_ratio']:.0e}",
        "dense" if rerouted is None else f"{rerouted:.0%}",
        "same" if shapes(scratch / "export") == shapes(original) else "DIFFERENT",
        f"{seconds:.0f} s",
    ]
    return f"| {' | '.join(map(str, cells))} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("families", nargs="*", help="train only these, even if they have a result")
    parser.add_argument("--steps", type=int, default=10)
    parser.add_argument("--results", type=Path, default=Path("runs/families.json"))
    arguments = parser.parse_args()
    transformers.logging.disable_progress_bar()
    arguments.results.parent.mkdir(parents=True, exist_ok=True)
    rows = json.loads(arguments.results.read_text()) if arguments.results.exists() else {}
    for family in arguments.families or [name for name in CURRENT_FAMILIES if name not in rows]:
        with tempfile.TemporaryDirectory() as scratch:
            rows[family] = train(family, arguments.steps, Path(scratch))
        arguments.results.write_text(json.dumps(rows, indent=1))
    print("| Family | Steps | Held-out before | After | Largest log-ratio | Rerouted | Layout | Time |")
    print("|---|--:|--:|--:|--:|--:|---|--:|", *rows.values(), sep="\n")


if __name__ == "__main__":
    main()
