"""Writes the schemas here, and two pages of docs, from the types: `uv run python -m schemas.generate`.

The examples and the released schemas are not generated.
They stand for what users have stored, so they never change.
"""

import json
from pathlib import Path
from typing import Any

from pydantic import BaseModel, TypeAdapter

from schemas.asyncapi import asyncapi_document
from schemas.reference import event_reference
from swe_events.config import Config
from swe_events.evaluation.held_out import Evaluation
from swe_events.events.attachments import AttachmentHeader
from swe_events.events.wire import JSON_TOPICS
from swe_events.run_state.eval_episodes import TaskEpisodes
from swe_events.runs.checkpoint_index import Checkpoint
from swe_events.store.identity import RunIdentity
from swe_events.streams.archive_format import ArchiveIndex, Envelope
from swe_events.trainer.replay.plan import Report
from swe_events.weights.manifest import Manifest

ROOT = Path(__file__).parent.parent
FORMATS: dict[str, TypeAdapter[Any]] = JSON_TOPICS | {
    "attachment-header": TypeAdapter(AttachmentHeader),
    "manifest": TypeAdapter(Manifest),
    "checkpoint": TypeAdapter(Checkpoint),
    "run": TypeAdapter(RunIdentity),
    "evaluation": TypeAdapter(Evaluation),
    "eval-episodes": TypeAdapter(TaskEpisodes),
    "replay": TypeAdapter(Report),
    "archive": TypeAdapter(ArchiveIndex),
    "archive-envelope": TypeAdapter(Envelope),
}

_CONFIG_INTRO = """# Configuration

<!-- Generated from swe_events/config by schemas/generate.py. -->

A config is a TOML file, and every key is optional. `--set key=value` overrides any key.
A relative path starts from the file that names it, or from the working directory if given on the command line.
With a top-level `extends = "other.toml"`, a file's keys go over those of the other.

`run` saves the config as `DIR/config.toml`. On resume, the keys you give go over the saved ones and each change is
printed and logged. `name`, `seed`, `model.name`, `model.dtype`, `model.quantization`, `trainer.optimizer`,
`trainer.quantization_aware`, `trainer.lora_rank`, `trainer.lora_rate_factor`, `sft.steps` and `store.url`
cannot change.
"""


def json_schemas() -> dict[str, dict[str, Any]]:
    schemas: dict[str, dict[str, Any]] = {}
    for name, adapter in FORMATS.items():
        schema = schemas[name] = {"$schema": "https://json-schema.org/draft/2020-12/schema", **adapter.json_schema()}
        if "id" in schema.get("properties", {}):
            schema["required"] = ["id", *schema["required"]]
    return schemas


def generated_files() -> dict[Path, str]:
    documents = {f"{name}.schema.json": schema for name, schema in json_schemas().items()}
    documents["asyncapi.json"] = asyncapi_document()
    return {ROOT / "schemas" / name: json.dumps(each, indent=2) + "\n" for name, each in documents.items()} | {
        ROOT / "docs" / "configuration.md": _CONFIG_INTRO + _config_tables("", Config()),
        ROOT / "docs" / "events.md": event_reference(),
    }


def _config_tables(name: str, section: BaseModel) -> str:
    text = f"\n## {f'`[{name}]`' if name else 'Top level'}\n\n| Key | Default | Meaning |\n|---|---|---|\n"
    sections = {key: value for key, value in section if isinstance(value, BaseModel)}
    for key, field in type(section).model_fields.items():
        if key not in sections:
            default = "unset" if field.default is None else f"`{json.dumps(field.default)}`"
            text += f"| `{key}` | {default} | {field.description} |\n"
    return text + "".join(_config_tables(key, inner) for key, inner in sections.items())


if __name__ == "__main__":
    for path, content in generated_files().items():
        path.write_text(content)
