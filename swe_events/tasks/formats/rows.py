"""Read the rows of a Hugging Face data set, a Parquet file, or a JSONL, JSON or CSV file that may be gzipped.

CSV is known by the file's name, and the other formats by their content.
"""

import gzip
import re
import tempfile
import zlib
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import orjson

from swe_events.config.loading import is_hub_name
from swe_events.errors import RunError, one_line
from swe_events.files import read_text
from swe_events.tasks.formats.hub import dataset_rows
from swe_events.tasks.formats.spreadsheets import csv_rows

MAX_FILE_BYTES = 2 << 30
MAX_LINE_CHARACTERS = 16 << 20
MAX_NESTING = 64

_ONE_LINE_BY_ID = re.compile(r'\s*\{ *"[^"\n]*" *: *\{.*+\s*')
_STRING_OR_BRACKET = re.compile(r'"[^"\\]*(?:\\.[^"\\]*)*"|[\[\]{}]')


@dataclass(frozen=True)
class Row:
    """One record of a file. Field names match in any letter case, and a null counts as absent.

    The methods that return a field also remove it from `fields`.
    """

    place: str
    """Where the row is, for error messages, such as `tasks.jsonl line 14`."""
    fields: dict[str, Any]

    def has(self, *names: str) -> bool:
        """Whether any of these fields is present."""
        return any(key.strip().lower() in names and value is not None for key, value in self.fields.items())

    def take(self, name: str, *aliases: str) -> Any:
        """Remove a field and return its value, or None if it is absent."""
        for wanted in (name, *aliases):
            for key, value in self.fields.items():
                if value is not None and key.strip().lower() == wanted:
                    return self.fields.pop(key)
        return None

    def require(self, *wanted: str | tuple[str, ...], advice: str = "") -> None:
        """Raise unless every wanted field is present. Each is a name, or a tuple of a name and its aliases."""
        for field in wanted:
            names = (field,) if isinstance(field, str) else field
            if not self.has(*names):
                found = ", ".join(key for key, value in self.fields.items() if value is not None)
                raise RunError(f'{self.place}: no "{names[0]}" field (found: {found[:200]}); {advice}'.rstrip("; "))

    def text(self, name: str, *aliases: str) -> str:
        """Take a text field. Empty if it is absent."""
        value = self.take(name, *aliases) or ""
        if not isinstance(value, str):
            raise RunError(f'{self.place}: "{name}" must be text')
        return value

    def statement(self, name: str, *aliases: str) -> str:
        """Take the text field that states the problem, which must not be blank."""
        text = self.text(name, *aliases)
        if not text.strip():
            raise RunError(f'{self.place}: "{name}" is empty, so the model would be asked nothing; fill it in')
        return text

    def texts(self, name: str, *aliases: str) -> list[str]:
        """Take a field that is a list of text. Empty if it is absent."""
        items = as_list(self.take(name, *aliases) or [])
        if not isinstance(items, list) or not all(isinstance(item, str) for item in items):
            raise RunError(f'{self.place}: "{name}" must be a list of text')
        return items

    def identifier(self, *names: str) -> str:
        """Take an id, which may be text or a whole number, and return it as text."""
        value = self.take(*names)
        if isinstance(value, float) and value.is_integer():  # Data frames turn integer columns with nulls into floats.
            value = int(value)
        if not isinstance(value, str | int):
            raise RunError(f'{self.place}: "{names[0]}" must be text or a whole number')
        return str(value).strip()


def as_list(value: Any) -> Any:
    """Wrap a single string or object in a list. A list stored as JSON text, as in a spreadsheet, is parsed."""
    value = from_json_text(value, "[")
    return [value] if isinstance(value, str | dict) else value


def from_json_text(value: Any, opening: str) -> Any:
    """Parse `value` if it is valid JSON text that starts with the bracket `opening`. Otherwise return it unchanged."""
    if isinstance(value, str) and value.lstrip().startswith(opening):
        with suppress(orjson.JSONDecodeError):
            return orjson.loads(value)
    return value


def read_rows(path: Path) -> Iterator[Row]:
    """Yield a file's rows. Raises `RunError` at a row that is malformed or over a limit."""
    for place, fields in _read(path):
        if not isinstance(fields, dict):
            raise RunError(f"{place}: not a JSON object; write one JSON object a line")
        if _is_deeper_than(fields, MAX_NESTING):
            raise RunError(f"{place}: nested deeper than the limit of {MAX_NESTING} levels")
        yield Row(place, fields)


def _read(path: Path) -> Iterator[tuple[str, Any]]:
    """Detect the file's format, and yield each row's location (for error messages) and parsed value."""
    if is_hub_name(str(path), Path.cwd()):
        return dataset_rows(str(path))
    start = b""
    if path.is_file():  # Peek at the first bytes only in a regular file: a pipe can be read only once.
        with suppress(OSError), path.open("rb") as file:
            start = file.read(4)
    if start == b"PAR1":
        return _parquet(path)
    text = _gunzipped(path) if start.startswith(b"\x1f\x8b") else read_text(path, MAX_FILE_BYTES)
    if text.startswith("version https://git-lfs"):
        raise RunError(f"{path} is a Git LFS pointer, not the data; fetch it with: git lfs pull")
    if path.name.lower().removesuffix(".gz").endswith((".csv", ".tsv")):
        return csv_rows(path, text, MAX_LINE_CHARACTERS)
    is_document = re.match(r'\s*(\[|\{[ \t]*\n\s*")', text) or _ONE_LINE_BY_ID.fullmatch(text)
    return _json_document(path, text) if is_document else _json_lines(path, text)


def _json_lines(path: Path, whole: str) -> Iterator[tuple[str, Any]]:
    # Not `splitlines`, which also breaks at separators that JSON strings may hold.
    for number, line in enumerate(whole.split("\n"), 1):
        place = f"{path} line {number}"
        text = line.lstrip("\ufeff").strip()
        if not text:
            continue
        if len(text) > MAX_LINE_CHARACTERS:
            raise RunError(f"{place}: longer than the limit of {MAX_LINE_CHARACTERS:,} characters")
        try:
            yield place, orjson.loads(text)
        except orjson.JSONDecodeError as error:
            raise RunError(
                f"{place}: not valid JSON ({error.msg} at column {error.colno}); write one JSON object a line"
            ) from error


def _json_document(path: Path, text: str) -> Iterator[tuple[str, Any]]:
    try:
        document = orjson.loads(text)
    except orjson.JSONDecodeError as error:
        raise RunError(
            f"{path} line {error.lineno}: not valid JSON ({error.msg} at column {error.colno}); "
            "write a list of objects, or one object a line"
        ) from error
    if isinstance(document, dict):  # Either one row, or `{id: row}`, as SWE-bench allows for predictions.
        by_id = all(isinstance(value, dict) for value in document.values())
        if not by_id:
            yield f"{path} line 1", document
            return
        document = list(document.values())
    lines = _lines_of_items(text)
    for number, item in enumerate(document, 1):
        yield f"{path} line {next(lines, 1)}, item {number}", item


def _lines_of_items(text: str) -> Iterator[int]:
    """Yield the line number at which each object or list directly inside a JSON document starts."""
    depth = 0
    line = 1
    counted_to = 0
    for found in _STRING_OR_BRACKET.finditer(text):
        first = text[found.start()]
        if first in "[{":
            depth += 1
            if depth == 2:
                line += text.count("\n", counted_to, found.start())
                counted_to = found.start()
                yield line
        elif first in "]}":
            depth -= 1


def _gunzipped(path: Path) -> str:
    with tempfile.NamedTemporaryFile(prefix="swe-events-tasks-") as plain:
        try:
            with gzip.open(path) as packed:
                while plain.tell() <= MAX_FILE_BYTES and (chunk := packed.read(1 << 20)):
                    plain.write(chunk)
            plain.flush()
            return read_text(Path(plain.name), MAX_FILE_BYTES)
        except (gzip.BadGzipFile, EOFError, zlib.error) as error:
            raise RunError(f"{path} is a damaged gzip file ({error}); fetch it again") from error
        except RunError as error:
            raise RunError(str(error).replace(plain.name, str(path))) from error


def _parquet(path: Path) -> Iterator[tuple[str, Any]]:
    import pyarrow.parquet  # Imported here because it takes a fifth of a second.

    number = 0
    size = 0
    try:
        with pyarrow.parquet.ParquetFile(path) as file:
            for batch in file.iter_batches(batch_size=256):
                size += batch.nbytes
                if size > MAX_FILE_BYTES:
                    raise RunError(f"{path} holds more than the limit of {MAX_FILE_BYTES:,} bytes")
                # Round-trip through JSON, so that dates and the like become text, as in the other formats.
                for fields in orjson.loads(orjson.dumps(batch.to_pylist(), default=str)):
                    number += 1
                    yield f"{path} row {number}", fields
    except (pyarrow.ArrowException, OSError, ValueError) as error:
        raise RunError(f"{path} is a damaged Parquet file ({one_line(error)}); fetch it again") from error


def _is_deeper_than(value: Any, levels: int) -> bool:
    if not isinstance(value, dict | list):
        return False
    children = value.values() if isinstance(value, dict) else value
    return levels == 0 or any(_is_deeper_than(child, levels - 1) for child in children)
