"""`kill -9` of a worker at turn 150 of 200, with the built-in agent and with mini-swe-agent, which must be on PATH."""

import tempfile
from pathlib import Path

from tests.e2e.takeover import kill_at_turn

if __name__ == "__main__":
    print("| Agent | Turns sampled again | From the kill to the next turn |\n|---|--:|--:|")
    for name, arguments in {"Built in": [], "mini-swe-agent": ["examples/mini-swe-agent/config.toml"]}.items():
        with tempfile.TemporaryDirectory() as folder:
            repeated, resumed_s = kill_at_turn(Path(folder), 200, 150, *arguments)
        print(f"| {name} | {repeated} | {resumed_s:.0f} s |", flush=True)
