"""The `plan` and `selftest` commands, which say whether a run fits some GPUs, and whether a GPU computes right."""

import json
import sys
from pathlib import Path
from typing import Annotated

import typer

from swe_events.cli.options import JsonOption, SetOption
from swe_events.cli.terminal import say, say_json
from swe_events.errors import RunError


def plan(
    gpus: Annotated[int, typer.Option(min=1, max=16_384, help="The trainer's GPUs.")],
    gpu_gb: Annotated[float, typer.Option(min=0, help="The memory of each, in GB.")],
    context: Annotated[int, typer.Option(metavar="TOKENS", min=2, max=1 << 24, help="The longest episode's context.")],
    config: Annotated[Path | None, typer.Argument(metavar="[CONFIG]", help="A config to start from.")] = None,
    model: Annotated[
        str | None, typer.Option(help="A model on the hub, or a folder with its config.json. By default, the config's.")
    ] = None,
    engine: Annotated[
        bool | None,
        typer.Option(
            "--engine/--no-engine", help="Whether an engine shares the GPUs. By default, if there is one GPU."
        ),
    ] = None,
    overrides: SetOption = None,
    as_json: JsonOption = False,
) -> None:
    """Choose the trainer's layout and say whether it fits, by running its step on fake tensors. Needs no GPU."""
    from swe_events.config import load_config
    from swe_events.logs import silence_logs
    from swe_events.models.hub import config_folder
    from swe_events.planning.plan import make_plan

    silence_logs()
    settings = load_config(config, overrides or ())
    folder = config_folder(model or settings.model.name)
    found = make_plan(settings, folder, gpus, gpu_gb, context, with_engine=gpus == 1 if engine is None else engine)
    if as_json:
        say_json(found.model_dump())
        return
    verdict = "It fits" if found.fits else "It does not fit"
    say(f"{verdict}: {found.peak_gb:.3g} GB of tensors and a reserve of {found.reserve_gb:.2g} GB, on {gpu_gb:g} GB.")
    say(f"A trainer rank has {found.trainer_gb:.3g} GB, with {found.state_gb:.3g} of weights, gradients and optimiser.")
    say(f"An engine has {found.engine_gb:.3g} GB, on {'the same' if found.engine_included else 'other'} GPUs.")
    say("\n".join(["", "[trainer]", *(f"{key} = {json.dumps(value)}" for key, value in found.layout.items())]))


def selftest(
    device: Annotated[str, typer.Option(help="`cuda`, `cpu`, or `auto` for a GPU if there is one.")] = "auto",
    as_json: JsonOption = False,
) -> None:
    """Check this machine's accelerator against the CPU's results. Needs no network. Exits with 1 if a check fails."""
    from swe_events.logs import silence_logs
    from swe_events.selftest.checks import run_checks

    if device not in ("auto", "cuda", "cpu"):
        raise RunError(f'there is no device "{device}"; choose auto, cuda or cpu')
    silence_logs()
    findings = []
    for finding in run_checks(device):
        findings.append(finding)
        if not as_json:
            say(f"{'ok' if finding.ok else 'FAILED':8}{finding.check:44}{finding.detail}")
    is_ok = all(finding.ok for finding in findings)
    if as_json:
        say_json({"ok": is_ok, "findings": [finding._asdict() for finding in findings]})
    sys.exit(0 if is_ok else 1)
