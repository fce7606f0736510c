"""What the dashboard, Prometheus and the sinks ask of the index. A user's text is only ever a parameter."""

from collections import defaultdict
from sqlite3 import Connection
from typing import Annotated, Any, Literal, NamedTuple

import orjson
from pydantic import BaseModel, Field

from swe_events.run_state.ledger import Counts

ROWS_PER_PAGE = 50
MAX_COUNTED = 10_000
"""A search stops counting its matches here."""
_MAX_BUCKETS = 600
_MAX_TASK_GROUPS = 2000

Row = dict[str, Any]
Number = Annotated[int, Field(ge=0, lt=2**62)]
Text = Annotated[str, Field(max_length=500)]


class Point(NamedTuple):
    """One value of a named curve, such as `reward`, at a step."""

    curve: str
    step: int
    value: float


class Search(BaseModel, allow_inf_nan=False):
    """Filters on episodes, their order, and the first row to show."""

    task: Text | None = None
    """Any part of a task's id."""
    task_set: Text | None = None
    finish_reason: Text | None = None
    rule: Text | None = None
    outcome: Text | None = None
    group: Number | None = None
    min_reward: float | None = None
    max_reward: float | None = None
    min_tokens: Number | None = None
    max_tokens: Number | None = None
    text: Text | None = None
    """Words that occur in this order. The last may be the start of a word."""
    sort: Literal["offset", "reward", "tokens", "turns", "step", "task_id"] = "offset"
    order: Literal["asc", "desc"] = "desc"
    start: Number = 0


_CONDITIONS = {
    "task": "instr(task_id, :task)",
    "task_set": "task_set = :task_set",
    "finish_reason": "finish_reason = :finish_reason",
    "rule": "rule = :rule",
    "outcome": "outcome = :outcome",
    "group": '"group" = :group',
    "min_reward": "reward >= :min_reward",
    "max_reward": "reward <= :max_reward",
    "min_tokens": "tokens >= :min_tokens",
    "max_tokens": "tokens <= :max_tokens",
    "text": "offset IN (SELECT rowid FROM texts WHERE texts MATCH :text)",
}


def search_episodes(db: Connection, search: Search) -> Row:
    """One page of the matching episodes, how many match, and the values that each filter can take."""
    given = {name: value for name, value in search if value not in (None, "")}
    if search.text:
        given["text"] = '"' + search.text.replace('"', '""').replace("\0", " ") + '"*'
    where = " AND ".join(condition for name, condition in _CONDITIONS.items() if name in given) or "true"
    # The `+` keeps SQLite from walking an index for the order, which is slower than a scan when a filter is strict.
    column = "offset" if search.sort == "offset" else f"+{search.sort}"
    order = f"{column} {search.order} NULLS LAST, offset" if search.sort != "offset" else f"offset {search.order}"
    page = f"SELECT offset FROM episodes WHERE {where} ORDER BY {order} LIMIT {MAX_COUNTED + 1}"
    offsets = [offset for (offset,) in db.execute(page, given)]
    shown = offsets[search.start : min(search.start + ROWS_PER_PAGE, MAX_COUNTED)]
    choices = defaultdict(list)
    for field, value in db.execute("SELECT field, value FROM tallies WHERE count > 0"):
        choices[field].append(value)
    return {
        "rows": [row for offset in shown for row in episodes_where(db, "offset", offset)],
        "start": search.start,
        "page": ROWS_PER_PAGE,
        "total": min(len(offsets), MAX_COUNTED),
        "has_more": len(offsets) > MAX_COUNTED,
        "choices": choices,
    }


def episodes_where(db: Connection, column: Literal["offset", "id", '"group"'], value: int | str) -> list[Row]:
    query = f"SELECT * FROM episodes JOIN excerpts USING (offset) WHERE {column} = ?"
    return [dict(row) for row in db.execute(query, (value,))]


def task_history(db: Connection, task_id: str) -> list[Row]:
    """The task's latest groups, oldest first, each with its step, mean reward and length, and episodes."""
    query = """
        SELECT "group", max(step) AS step, avg(reward) AS reward, avg(tokens) AS tokens, max(task_set) AS task_set,
            json_group_array(json_object('id', id, 'reward', reward, 'passed', passed, 'tokens', tokens,
                'finish_reason', finish_reason, 'outcome', outcome)) AS episodes
        FROM episodes WHERE task_id = ? GROUP BY "group" ORDER BY "group" DESC LIMIT ?"""
    rows = db.execute(query, (task_id, _MAX_TASK_GROUPS)).fetchall()
    return [dict(row) | {"episodes": orjson.loads(row["episodes"])} for row in reversed(rows)]


def listing(db: Connection, table: Literal["drops", "incidents"], start: int, count: int = ROWS_PER_PAGE) -> Row:
    """A page of a table's rows, the newest first."""
    order = "at" if table == "incidents" else "rowid"
    rows = db.execute(f"SELECT * FROM {table} ORDER BY {order} DESC LIMIT ? OFFSET ?", (count, start))
    [total] = db.execute(f"SELECT coalesce(max(rowid), 0) FROM {table}").fetchone()
    return {"rows": [dict(row) for row in rows], "start": start, "page": count, "total": total}


def ledger(db: Connection) -> Counts:
    """The outcomes of the episodes that have been indexed. They come from one reading, so they always add up."""
    outcomes = dict(db.execute("SELECT value, count FROM tallies WHERE field = 'outcome' AND count > 0").fetchall())
    produced = sum(outcomes.values())
    return Counts(
        produced=produced, trained=outcomes.pop("trained", 0), waiting=outcomes.pop("waiting", 0), dropped=outcomes
    )


def count_dead_letters(db: Connection) -> int:
    return int(db.execute("SELECT count(*) FROM incidents WHERE kind = 'dead letter'").fetchone()[0])


def is_closed(db: Connection, group: int) -> bool:
    """Whether a group has delivered its episodes, or was given up."""
    query = 'SELECT 1 FROM episodes WHERE "group" = ?1 UNION SELECT 1 FROM drops WHERE "group" = ?1 AND closes_group'
    return db.execute(query, (group,)).fetchone() is not None


def curves_serial(db: Connection) -> int:
    """A number that rises whenever a curve changes."""
    return int(db.execute("SELECT coalesce(max(serial), 0) FROM points").fetchone()[0])


def curves(db: Connection) -> dict[str, list[tuple[int, float]]]:
    """Each curve's points. Of a long one, only the lowest and highest in each range of steps, so that spikes show."""
    [last] = db.execute("SELECT coalesce(max(step), 0) FROM steps").fetchone()
    # Reading each range from `points_by_curve` takes a third of the time of grouping, which sorts every point.
    in_range = "SELECT serial FROM points WHERE curve = newest.curve AND step >= first AND step < first + :width"
    query = f"""
        WITH RECURSIVE ranges (first) AS (SELECT 0 UNION SELECT first + :width FROM ranges LIMIT {_MAX_BUCKETS + 1}),
        newest AS (SELECT curve, max(step), serial FROM points GROUP BY curve),
        shown AS (
            SELECT ({in_range} ORDER BY value LIMIT 1) FROM newest, ranges
            UNION SELECT ({in_range} ORDER BY value DESC LIMIT 1) FROM newest, ranges
            UNION SELECT serial FROM newest
        )
        SELECT curve, step, value FROM points WHERE serial IN shown ORDER BY curve, step"""
    by_curve = defaultdict(list)
    for curve, step, value in db.execute(query, {"width": 1 + last // _MAX_BUCKETS}):
        by_curve[curve].append((step, value))
    return by_curve


def latest_under(db: Connection, family: str) -> dict[str, float]:
    """The latest value of each curve called `<family>/<name>`, by name."""
    query = "SELECT curve, max(step), value FROM points WHERE curve > ? AND curve < ? GROUP BY curve"
    rows = db.execute(query, (f"{family}/", f"{family}0"))  # "0" is the character after "/".
    return {curve.partition("/")[2]: value for curve, _, value in rows}


def points_after(db: Connection, serial: int, count: int) -> tuple[int, list[Point]]:
    """Up to `count` points that were added or changed after `serial`, and the serial of the last."""
    query = "SELECT serial, curve, step, value FROM points WHERE serial > ? ORDER BY serial LIMIT ?"
    rows = db.execute(query, (serial, count)).fetchall()
    return rows[-1]["serial"] if rows else serial, [Point(*row[1:]) for row in rows]
