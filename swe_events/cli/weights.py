"""`weights export`."""

from pathlib import Path
from typing import Annotated

import typer

from swe_events.cli.options import JsonOption, RunArgument, SetOption, VersionOption
from swe_events.cli.terminal import say, say_json
from swe_events.errors import RunError

app = typer.Typer(help="Work with weights.", no_args_is_help=True)


@app.command()
def export(
    run: RunArgument,
    output: Annotated[Path, typer.Option("--output", "-o", help="A new or empty folder.")],
    version: VersionOption = None,
    overrides: SetOption = None,
    as_json: JsonOption = False,
) -> None:
    """Write a version as a Hugging Face model folder."""
    from swe_events.config import load_config
    from swe_events.files import whole_or_absent
    from swe_events.store import open_store
    from swe_events.weights.chain import read_manifest, write_version

    if output.exists() and (output.is_file() or any(output.iterdir())):
        raise RunError(f"{output} already exists; give a new or empty folder")
    store = open_store(load_config(run, overrides or ()))
    manifest = read_manifest(store, version)
    with whole_or_absent(output) as scratch:
        write_version(store, manifest.version, scratch)
    if as_json:
        say_json({"version": manifest.version, "step": manifest.step, "checksum": manifest.checksum})
    else:
        say(f"Wrote version {manifest.version} (step {manifest.step}, checksum {manifest.checksum}) to {output}")
