"""Arguments and options that several subcommands share."""

from pathlib import Path
from typing import Annotated, Any

import typer

RunArgument = Annotated[Path, typer.Argument(metavar="RUN", help="A run's folder, or its config.")]
SetOption = Annotated[
    list[str] | None, typer.Option("--set", metavar="KEY=VALUE", help="Override a config key. May be repeated.")
]
JsonOption = Annotated[bool, typer.Option("--json", help="Print JSON.")]
ModelOption = Annotated[str | None, typer.Option(help="A Hugging Face model name, or a folder.")]
TasksOption = Annotated[
    list[Path] | None,
    typer.Option(help="A file of tasks, or a Hugging Face data set. Repeat it to mix several in equal shares."),
]
VersionOption = Annotated[
    int | None, typer.Option(min=0, help="A version of the run's weights. By default, the newest.")
]


def flags_as_overrides(values: dict[str, Any]) -> list[str]:
    """The flags that were given, by their config keys, as `--set` overrides. A list of one stands for its item."""
    from swe_events.config.loading import as_overrides

    given = {key: value for key, value in values.items() if value not in (None, [])}
    return as_overrides(
        {key: each[0] if isinstance(each, list) and not each[1:] else each for key, each in given.items()}
    )
