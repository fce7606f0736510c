"""The `weights export`, `weights diff` and `weights apply` commands.

A version is a numbered set of weights that a run published. A delta is a lossless diff between two sets of weights.
"""

from pathlib import Path
from typing import Annotated

import typer

from swe_events.cli.options import JsonOption, RunArgument, SetOption, VersionOption
from swe_events.cli.terminal import say, say_json
from swe_events.errors import RunError

app = typer.Typer(help="Export weights, and make or apply deltas.", no_args_is_help=True)

BaseArgument = Annotated[Path, typer.Argument(metavar="BASE", help="A safetensors file, or a model folder.")]
ThreadsOption = Annotated[
    int | None, typer.Option(min=1, max=1024, help="Threads to use. By default, one for each core.")
]


@app.command()
def export(
    run: RunArgument,
    output: Annotated[Path, typer.Option("--output", "-o", help="A new or empty folder.")],
    version: VersionOption = None,
    adapter: Annotated[bool, typer.Option("--adapter", help="Write only the LoRA adapters, for PEFT.")] = False,
    overrides: SetOption = None,
    as_json: JsonOption = False,
) -> None:
    """Write a version of a run's weights as a Hugging Face model folder."""
    from swe_events.config import load_config
    from swe_events.files import atomic_write, require_new_or_empty
    from swe_events.store import open_store
    from swe_events.weights.chain import read_manifest, write_version

    require_new_or_empty(output)
    config = load_config(run, overrides or ())
    store = open_store(config)
    if adapter:
        from swe_events.trainer.peft_adapter import write_adapter

        with atomic_write(output) as scratch:
            step = write_adapter(config, store, version, scratch)
        report: dict[str, object] = {"step": step}
        written = f"the adapters of step {step}"
    else:
        manifest = read_manifest(store, version)
        with atomic_write(output) as scratch:
            write_version(store, manifest.version, scratch)
        report = {"version": manifest.version, "step": manifest.step, "checksum": manifest.checksum}
        written = f"version {manifest.version} (step {manifest.step}, checksum {manifest.checksum})"
    if as_json:
        say_json(report)
    else:
        say(f"Wrote {written} to {output}")


@app.command()
def diff(
    base: BaseArgument,
    new: Annotated[Path, typer.Argument(metavar="NEW", help="A later version of BASE.")],
    output: Annotated[Path, typer.Option("--output", "-o", metavar="DELTA", help="A new file.")],
    codec: Annotated[
        str, typer.Option(help="The encoding: steps (which weights changed, by how much) or xor-zstd (compressed XOR).")
    ] = "steps",
    threads: ThreadsOption = None,
    as_json: JsonOption = False,
) -> None:
    """Write the delta that turns BASE into NEW, byte for byte."""
    from swe_events.weights.codecs import BY_NAME
    from swe_events.weights.diffing import write_delta

    if codec not in BY_NAME:
        raise RunError(f'there is no codec "{codec}"; choose {" or ".join(BY_NAME)}')
    summary = write_delta(base, new, output, BY_NAME[codec], threads)
    if as_json:
        say_json(summary._asdict())
    else:
        share = summary.delta_bytes / summary.new_bytes
        say(f"Wrote {output}: {summary.delta_bytes:,} bytes, {share:.3%} of the {summary.new_bytes:,} in {new}")


@app.command()
def apply(
    base: BaseArgument,
    delta: Annotated[Path, typer.Argument(metavar="DELTA", help="A file written by `weights diff`.")],
    output: Annotated[Path, typer.Option("--output", "-o", metavar="OUT", help="A new file or folder.")],
    threads: ThreadsOption = None,
    as_json: JsonOption = False,
) -> None:
    """Rebuild the new version from BASE and DELTA, and verify every byte."""
    from swe_events.weights.diffing import apply_delta

    summary = apply_delta(base, delta, output, threads)
    if as_json:
        say_json(summary._asdict())
    else:
        say(f"Wrote {output}: {summary.new_bytes:,} bytes, all verified")
