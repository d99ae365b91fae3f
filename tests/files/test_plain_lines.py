"""Arrow's way through a CSV file, against DuckDB's and against the rows that were written."""

import csv
import io
import random

import pytest

from gpuprior import InputError
from gpuprior.data.spelling import Dialect
from gpuprior.files import delimited, plain_lines
from gpuprior.files.location import Location

CELLS = ["1", "2.5", "", "", "a b", "é", " x", "\\N", "a,b", 'say "hi"', "a;b", "a\tb"]
ODD = [
    '"',
    '""',
    ' "a"',
    '"a" ',
    '"a"b',
    '5"',
    "\\",
    '\\"',
    "\r",
    "\n",
    "\r\n",
    "\n\n",
    ",",
    "\0",
    "\udcff",
    '"a\nb"',
]


def read(path, wanted, rows, **dialect):
    file, dialect = Location.of(str(path)), Dialect(**dialect)
    try:
        batches = list(
            delimited.read_batches(file, delimited.read_header(file, dialect), dialect, wanted, rows)
        )
    except InputError as error:
        return str(error)
    return [
        row for own, at in batches for row in zip(map(int, at), *(c.to_pylist() for c in own), strict=True)
    ]


def written(rng, delimiter, count=120):
    rows, text = [rng.choices(CELLS, k=3) for _ in range(count)], io.StringIO()
    quoting, ending = rng.choice([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]), rng.choice(["\n", "\r\n"])
    csv.writer(text, delimiter=delimiter, quoting=quoting, lineterminator=ending).writerows(["abc", *rows])
    return rows, text.getvalue()


@pytest.mark.parametrize("delimiter", ",;\t")
@pytest.mark.parametrize("wanted", [[0, 1, 2], [1], []])
def test_arrow_alone_reads_a_file_that_is_quoted_by_the_book(tmp_path, monkeypatch, delimiter, wanted):
    monkeypatch.delattr(delimited, "_strictly")
    for seed in range(5):
        rows, text = written(random.Random(seed), delimiter)
        (tmp_path / "a.csv").write_bytes(text.encode())
        expected = [(at, *(row[own] or None for own in wanted)) for at, row in enumerate(rows) if any(row)]
        assert read(tmp_path / "a.csv", wanted, 7, delimiter=delimiter) == expected


def test_whatever_is_odd_in_a_file_reads_as_by_duckdb_alone(tmp_path, monkeypatch):
    path, outcomes = tmp_path / "a.csv", set()
    for seed in range(150):
        rng = random.Random(seed)
        delimiter, quotes = rng.choice(",;\t"), rng.choice([None, None, None, False])
        text = written(rng, delimiter)[1]
        for _ in range(rng.randint(1, 2)):
            at = rng.choice([at for at, own in enumerate(text) if own in (delimiter, "\n") and at > 20]) + 1
            text = text[:at] + rng.choice(ODD) + text[at:]
        path.write_bytes(text.encode(errors="surrogateescape"))
        found = read(path, [0, 1, 2], 7, delimiter=delimiter, quotes=quotes)
        with monkeypatch.context() as patch:
            patch.setattr(plain_lines.Lines, "read", lambda *_: [None])
            alone = read(path, [0, 1, 2], 7, delimiter=delimiter, quotes=quotes)
        assert found == alone or "line endings change" in alone, seed  # Arrow does not mind that
        outcomes.add(type(found))
    assert outcomes == {str, list}


@pytest.mark.parametrize("note", ["plain", '"two\nlines"'])
def test_a_row_of_spaces_is_empty_to_both_readers(tmp_path, note):
    (tmp_path / "a.csv").write_text(f"a,b,c\n1,2,{note}\n , ,\t\n , ,x\n")
    assert [row[0] for row in read(tmp_path / "a.csv", [0], 7, delimiter=",")] == [0, 2]


def test_two_stray_quotes_may_not_swallow_the_rows_between_them(tmp_path):
    rows = ["id,note,x,y", *(f"{at},fine,1,2" for at in range(30))]
    rows[11], rows[13] = '10,"abc,1,2', '12,disk 5",1,2'
    (tmp_path / "a.csv").write_text("\n".join(rows))
    assert "row 11: a quoted field holds what looks like other rows" in read(tmp_path / "a.csv", [0], 7)
    assert len(read(tmp_path / "a.csv", [0], 7, quotes=False)) == 30
    rows[2] = '1,"a note\nof two lines",1,2'
    (tmp_path / "a.csv").write_text("\n".join(rows))
    assert "row 11: a quoted field holds what looks like other rows" in read(tmp_path / "a.csv", [0], 7)


@pytest.mark.parametrize("note", ["Flat, 2, 3\n12, High St", "red,green,blue\n1,2", "a,1,2\nb,c"])
def test_a_note_with_as_many_commas_as_a_row_is_still_a_note(tmp_path, note):
    (tmp_path / "a.csv").write_text(f'id,note,x,y\n0,"two\nlines",1,2\n1,"{note}",1,2\n')
    assert len(read(tmp_path / "a.csv", [0], 7)) == 2
