"""Read the rows of a CSV or TSV file, whose first line names the columns."""

import csv
import io
from collections.abc import Iterator
from pathlib import Path

from swe_events.errors import RunError


def csv_rows(path: Path, text: str, max_cell_characters: int) -> Iterator[tuple[str, dict[str, str | None]]]:
    """Yield each row's location and cells. An empty cell is None, and a blank line is skipped."""
    heading = text.lstrip().partition("\n")[0]
    delimiter = max(",;\t", key=heading.count)
    is_spaced = f"{delimiter} " in heading  # Otherwise a cell's leading spaces may be its indentation.
    csv.field_size_limit(max_cell_characters)
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=is_spaced, strict=True)
    columns: list[str] = []
    line = 1
    try:
        for cells in reader:
            place = f"{path} line {line}"
            line = reader.line_num + 1
            if not any(cell.strip() for cell in cells):
                continue
            if not columns:
                columns = _column_names(place, cells)
            elif any(cells[len(columns) :]):
                raise RunError(
                    f"{place}: {len(cells)} cells under {len(columns)} columns ({', '.join(columns)[:200]}); "
                    "name the columns in the first line, and quote cells that hold commas"
                )
            else:
                yield place, {column: cell or None for column, cell in zip(columns, cells, strict=False) if column}
    except csv.Error as error:
        raise RunError(f'{path} line {line}: not valid CSV ({error}); write a quote inside quotes as ""') from error


def _column_names(place: str, cells: list[str]) -> list[str]:
    names = [cell.strip() for cell in cells]
    seen = set()
    for name in filter(None, names):
        if name.lower() in seen:
            raise RunError(f'{place}: two columns are called "{name[:200]}"; rename one')
        seen.add(name.lower())
    return names
