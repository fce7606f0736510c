"""Read rows that have a prompt and no tests, as verl's, TRL's and most spreadsheets do. A user's reward scores them."""

import re

import orjson
import xxhash

from swe_events.events.task import Task
from swe_events.tasks.formats.native import PROMPT_FIELDS, native_task
from swe_events.tasks.formats.rows import Row

_LINE_OF_CODE = re.compile(r"^(def|class|import|from) ", re.MULTILINE)


def prompt_task(row: Row) -> Task:
    """Convert the row, and keep all of its fields. Without an id it gets their hash, which survives a reordering."""
    fields = dict(row.fields)
    task_id = xxhash.xxh3_64_hexdigest(orjson.dumps(fields, option=orjson.OPT_SORT_KEYS))
    prompt = Row(row.place, dict(fields)).take(*PROMPT_FIELDS)
    added = {} if row.has("prompt") else {"prompt": prompt}
    if not row.has("id", "task_id"):
        added["id"] = task_id
    # Prose such as "What is 2 + 2" happens to be valid Python.
    if isinstance(prompt, str) and not (row.has("format") or _LINE_OF_CODE.search(prompt)):
        added["format"] = "chat"
    present = {key: value for key, value in fields.items() if value is not None or key.strip().lower() not in added}
    return native_task(Row(row.place, present | added), need_tests=False)
