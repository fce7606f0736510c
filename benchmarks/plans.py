"""`swe-events plan` on real models' configs, and its figure against the allocator's on a model that runs here."""

import argparse
import json
import tempfile
import time
from pathlib import Path

from swe_events.config import Config, load_config
from swe_events.logs import silence_logs
from swe_events.models.hub import fetch_model
from swe_events.planning.plan import make_plan
from swe_events.selftest.checks import measure_peak
from tests.harness import cli
from tests.real_configs import config_only

CASES = [
    ("Qwen3-8B", 1, 80, 32_768, ["--set=trainer.lora_rank=16"]),
    ("Qwen3-30B-A3B", 8, 80, 131_072, []),
    ("Kimi-K2", 256, 141, 131_072, []),
]
CONTEXT = 1536
VARIANTS = {
    "All weights": [],
    "All weights, as on CUDA": ["trainer.mixed_precision=true", "model.compute_dtype=bfloat16"],
    "LoRA": ["trainer.lora_rank=8"],
}


def print_real_models() -> None:
    print("| Model | GPUs | Fits | Peak | Reserve | State | Layout | Time |\n|---|---|---|--:|--:|--:|---|--:|")
    for name, gpus, gpu_gb, context, settings in CASES:
        with tempfile.TemporaryDirectory() as folder:
            sizes = [f"--gpus={gpus}", f"--gpu-gb={gpu_gb}", f"--context={context}"]
            started = time.monotonic()
            plan = json.loads(
                cli("plan", f"--model={config_only(Path(folder), name)}", *sizes, *settings, "--json").stdout
            )
        figures = " | ".join(f"{plan[f'{key}_gb']:.1f} GB" for key in ("peak", "reserve", "state"))
        seconds = time.monotonic() - started
        print(
            f"| {name} | {gpus} of {gpu_gb} GB | {plan['fits']} | {figures} | {plan['layout']} | {seconds:.0f} s |",
            flush=True,
        )


def print_measured() -> None:
    silence_logs()
    folder = fetch_model(Config().model.name)
    print("| Training | State | Planned peak | Measured peak |\n|---|--:|--:|--:|")
    for name, settings in VARIANTS.items():
        common = ["model.device=cpu", "trainer.micro_batch_tokens=256", "trainer.activation_checkpointing=true"]
        config = load_config(None, [*common, *settings])
        plan = make_plan(config, folder, 1, 24, CONTEXT, with_engine=False)
        measured = measure_peak(config, folder, CONTEXT) / 1e9
        print(f"| {name} | {plan.state_gb:.2f} GB | {plan.peak_gb:.2f} GB | {measured:.2f} GB |", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=["real", "measured"])
    print_real_models() if parser.parse_args().part == "real" else print_measured()
