"""Well-formed rows of a CSV file that are not one case each: totals, and rows run together by stray quotes.

`text` is the file as a DuckDB relation, whose columns are c0, c1 and so on.
"""

import csv
import os
import re
from collections.abc import Sequence
from typing import Any

from gpuprior.errors import InputError
from gpuprior.files.location import Location

SPANNING_ROWS, SUSPECT_ROWS = 20, 10_000  # that are looked at
TAIL = 1 << 16  # bytes in which to find the last row
_TOTAL = (
    r"(?i)\s*((grand |sub-?)?totals?|totale|sum|summe|gesamt|totaal)(\s*:?\s*| (\d+|g[eé]n[eé]ral|\(.*\)))"
)


def last_row_of_totals(path: str, delimiter: str) -> tuple[int, str] | None:
    """Where the last row starts by saying that it holds totals, and how, if it has no other word."""
    with open(path, "rb") as plain:
        plain.seek(max(0, plain.seek(0, os.SEEK_END) - TAIL))
        line = plain.read().decode(errors="replace").rstrip(f'\r\n "{delimiter}').splitlines()[-1:]
    filled = [
        (at, cell) for at, cell in enumerate(next(csv.reader(line, delimiter=delimiter), [])) if cell.strip()
    ]
    if len(filled) < 2 or any(re.search(r"[^\W\d]{4}", cell) for _, cell in filled[1:]):
        return None
    return filled[0] if re.fullmatch(_TOTAL, filled[0][1]) else None


def refuse_totals(file: Location, text: Any, place: int, label: str) -> None:
    """Unless other rows are labelled so too."""
    if place >= len(text.columns):
        return
    labelled = f"regexp_full_match(c{place}, '{_TOTAL}')"
    found = (
        text.project(f"row_number() OVER () AS n, {labelled} AS total").filter("total").limit(2).fetchall()
    )
    if len(found) == 1 and (row := found[0][0]) > 2:
        raise InputError(
            f'{file}, row {row:,}: the last row, "{label.strip()}", holds totals and is not a case. '
            "Remove it. If it is a case, move it up."
        )


def _starts_and_ends_as_rows(cells: Sequence[str | None], delimiter: str) -> bool:
    """Whether, but for its quotes, a record's first and last lines have numbers in the same columns."""
    lines = re.split(r"\r?\n", delimiter.join(cell or "" for cell in cells))
    first, last = lines[0].split(delimiter), lines[-1].split(delimiter)
    numbers = [
        sum(bool(re.fullmatch(r"-?\d+([.,]\d+)?", cell)) for cell in pair)
        for pair in zip(first, last, strict=False)
        if all(pair)
    ]
    return len(first) == len(last) == len(cells) and 1 not in numbers and numbers.count(2) >= 2


def refuse_swallowed_rows(file: Location, text: Any, delimiter: str) -> None:
    """Two stray quotation marks would hide the rows between them.

    Hive and Postgres never quote. But with commas or semicolons fields may span lines and hold any
    separators, so there a field must hold exactly those of whole rows, and look like them if others do not.
    """
    cells, others = f"concat({', '.join(text.columns)})", len(text.columns) - 1
    breaks, marks = (f"len(string_split({cells}, chr({ord(own)}))) - 1" for own in ("\n", delimiter))
    spanning = text.project(f"row_number() OVER () AS n, {breaks} AS breaks, {marks} AS marks, *").filter(
        "breaks > 0"
    )
    if delimiter in ",;":
        found = spanning.limit(SPANNING_ROWS).fetchall() if others > 1 else []
        if any(marks != breaks * others for _, breaks, marks, *_ in found):
            alike = spanning.filter(f"marks = breaks * {others}").limit(SUSPECT_ROWS).fetchall()
            found = [row for row in alike if _starts_and_ends_as_rows(row[3:], delimiter)]
    else:
        found = spanning.filter(f"marks >= {max(others, 1)}").limit(1).fetchall()
    if found:
        raise InputError(
            f"{file}, row {found[0][0]:,}: a quoted field holds what looks like other rows. Mend the stray "
            "quote. If this file's fields are never quoted, pass --no-quotes. If the field is right, "
            "save the file as Parquet."
        )
