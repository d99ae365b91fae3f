"""Text as Hive and Postgres write it, and what a mistyped command gives away."""

from pathlib import Path

import pandas as pd
import pytest
from loans import loans, refusal, run, succeed


@pytest.mark.parametrize("delimiter", ["\t", "\x01"])
def test_stray_quotation_marks_hide_no_rows(workspace, delimiter):
    rows = loans(30).assign(note="plain")
    rows.loc[[10, 20], "note"] = '"big', '5 ft 3"'
    Path("hive.txt").write_text(
        "".join(delimiter.join(map(str, own)) + "\n" for own in [rows.columns, *rows.to_numpy()])
    )
    words = (
        "score",
        "loans.gpuprior",
        "hive.txt",
        "--out",
        "out.parquet",
        "--keep",
        "note",
        "--delimiter",
        delimiter,
    )
    assert "row 11: a quoted field holds what looks like other rows" in refusal(*words)
    succeed(*words, "--no-quotes")
    assert pd.read_parquet("out.parquet").note.tolist() == rows.note.tolist()


@pytest.mark.parametrize(
    "words",
    [
        ["http://bob:SECRET@127.0.0.1/f?sig=SECRET"],
        ["score", "m", "a.csv", "http://bob:SECRET@127.0.0.1/f?sig=SECRET", "--out", "o"],
        ["score", "loans.gpuprior", "http:/bob:SECRET@127.0.0.1/f", "--out", "o"],
        ["score", "loans.gpuprior", "127.0.0.1/f?sig=SECRET", "--out", "o"],
    ],
)
def test_a_mistyped_command_shows_no_secret(workspace, words):
    outcome = run(*words)
    assert (outcome.code, "Error" in outcome.err, "SECRET" in outcome.out + outcome.err) == (2, True, False)
