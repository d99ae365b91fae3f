"""Exit 2, one message that names the cause, and nothing left that could pass for a result."""

import errno
import gzip
import os
from pathlib import Path

import numpy as np
import pytest
from loans import loans, refusal, succeed

from gpuprior import InputError, PriorClassifier

ROWS = loans(300)
TEXT = ROWS.to_csv(index=False)
PARQUET = ROWS.to_parquet()
LAST_LINE = "1,0.5,{age},north,0.1,10,good\n"

BAD_FILES = {
    "missing column": (
        "x.csv",
        ROWS.drop(columns="last_year").to_csv(index=False),
        'missing the column "last_year"',
    ),
    "stray text": (
        "x.csv",
        TEXT + LAST_LINE.format(age="old"),
        'row 301: column "age" is "old", which is not a number',
    ),
    "currency": (
        "x.csv",
        ROWS.assign(age="$" + ROWS.age.astype(str)).to_csv(index=False),
        'row 1: column "age" is "$',
    ),
    "short row": (
        "x.csv",
        TEXT + "1,2\n" + LAST_LINE.format(age=30),
        "line 302: a ragged row, with fewer fields",
    ),
    "long row": ("x.csv", TEXT + LAST_LINE.format(age="3,0"), "line 302: a ragged row"),
    "long first row": (
        "x.csv",
        TEXT.replace("\n", "\n" + LAST_LINE.format(age="3,0"), 1),
        "line 2: a ragged row",
    ),
    "open quote": ("x.csv", TEXT.replace("good\n", '"good\n', 1), "quote"),
    "duplicate names": ("x.csv", TEXT.replace("id,", "age,", 1), 'duplicate column names: "age"'),
    "empty": ("x.csv", "", "is empty"),
    "only line breaks": ("x.csv", "\n\n", "is empty"),
    "cut CSV": ("x.csv", TEXT[:-12], "truncated"),
    "cut gzip": ("x.csv.gz", gzip.compress(TEXT.encode())[:-200], "truncated"),
    "cut Parquet": ("x.parquet", PARQUET[:-100], "truncated"),
    "damaged Parquet": ("x.parquet", PARQUET[:3000] + b"\xff" * 3000 + PARQUET[6000:], "damaged"),
    "a spreadsheet": ("x.xlsx", b"PK\x03\x04\x14\x00\x00\x00", "is an Excel"),
    "an old spreadsheet": ("x.xls", b"\xd0\xcf\x11\xe0\xa1\xb1\x1a\xe1\x00", "is an Excel"),
    "an image": ("x.csv", b"GIF89a\x01\x00", "is not utf-8 text"),
    "too wide": ("x.csv", ",".join(f"c{at}" for at in range(10_001)), "The limit is 10,000"),
}


def files():
    return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}


@pytest.mark.parametrize("fault", BAD_FILES)
def test_a_bad_file_stops_scoring_and_training(workspace, fault):
    name, content, message = BAD_FILES[fault]
    Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())
    before = files()
    assert message in refusal("score", "loans.gpuprior", name, "--out", "out.csv")
    assert message in refusal("train", "job.toml", "--set", f"data.train={name}")
    assert files() == before


def test_stray_text_on_the_last_row_of_a_large_file_leaves_no_output(workspace):
    Path("large.csv").write_text(TEXT + TEXT.partition("\n")[2] * 999 + LAST_LINE.format(age="12x"))
    message = 'large.csv, row 300,001: column "age" is "12x"'
    assert message in refusal("train", "job.toml", "--set", "data.train=large.csv")
    for out in ("out.parquet", "folder"):
        assert message in refusal("score", "loans.gpuprior", "large.csv", "--out", out)
    assert not [
        *Path().glob("out*"),
        *Path().glob("**/_pending*"),
        *Path().glob("folder/[!_]*"),
        *Path().glob("folder/_SUCCESS"),
    ]


@pytest.mark.parametrize(
    ("rows", "changes", "message"),
    [
        (ROWS.drop(columns="outcome"), [], 'missing the column "outcome", which is the target'),
        (ROWS.assign(outcome=ROWS.outcome.mask(ROWS.index == 6)), [], 'row 7: target "outcome" is missing'),
        (ROWS.assign(outcome=["0", "1", "NA"] * 100), [], 'is missing ("na") in 100 rows'),
        (ROWS.assign(outcome="bad"), [], "only one class"),
        (ROWS.assign(outcome=ROWS.last_year), [], "is continuous"),
        (ROWS.assign(outcome=ROWS.amount.astype(int)), [], 'task = "regression"'),
        (ROWS[:0], [], "no rows"),
        (ROWS.assign(w=-1), ["data.weight=w"], 'row 1: weight "w" is "-1", but it cannot be negative'),
        (ROWS.assign(amount=np.inf), [], 'cost column "amount" is "inf"'),
        (ROWS.assign(amount=np.nan), [], 'cost column "amount" is missing'),
        (ROWS, ["costs.approve.good=inf"], "Give a finite number"),
        (ROWS, ["costs.approve.ugly=1"], 'Unknown class "ugly"'),
        (ROWS, ["model.xgb_params.etaa=1"], 'Unknown XGBoost parameter "etaa"'),
        (ROWS, ["model.max_dept=3"], 'model: unknown key "max_dept". Did you mean "max_depth"?'),
        (ROWS, ["modle.path=x"], 'Did you mean "model"?'),
        (ROWS, ["data.train=nothing*.csv"], "matches no CSV or Parquet file"),
        (ROWS, ["data.train=nothing.csv"], "No such file"),
        (ROWS, ["data.score=new.csv"], "needs output.scores"),
        (ROWS, ["model.path=train.csv"], "would overwrite train.csv"),
        (ROWS, ["model.path=job.toml"], "would overwrite job.toml"),
        (ROWS, ["output.report=new.csv"], "must end in .html"),
        (
            ROWS,
            ["data.score=new.csv", "output.scores=out.csv", "output.keep=['nope']"],
            'missing the column "nope"',
        ),
        (ROWS, ["max_depth"], "--set takes section.key=value"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_job_that_cannot_be_right_is_refused(workspace, rows, changes, message):
    rows.to_csv("train.csv", index=False)
    before = files()
    assert message in refusal("run", "job.toml", *(word for change in changes for word in ("--set", change)))
    assert files() == before


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["new.csv", "--out", "new.csv", "--overwrite"], "would overwrite new.csv"),
        (["new.csv", "--out", "link.csv", "--overwrite"], "would overwrite new.csv"),
        (["new.csv", "--out", "loans.gpuprior", "--overwrite"], "would overwrite loans.gpuprior"),
        (["new.csv", "--out", ".", "--overwrite"], "would overwrite"),
        (["new.csv", "--out", "notes", "--overwrite"], 'holds other files, such as "part-000000.parquet"'),
        (["new.csv", "--out", "job.toml", "--overwrite"], "is a file"),
        (["new.csv", "--out", "train.csv"], "Pass --overwrite"),
        (["new.csv", "--out", "job.toml/out.csv"], "Cannot write"),
        (["notes", "--out", "notes/scores"], "inside the input folder"),
        (["notes", "--out", "out.csv", "--keep", "Decision"], "named like an output column"),
        (["new.csv", "--out", "out.csv", "--variants", "5000"], "limit of 1,000"),
        (["new.csv", "--out", "out.csv", "--costs", "new.csv"], "not valid TOML"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_output_never_harms_what_is_there(workspace, arguments, message):
    Path("notes").mkdir()
    ROWS.assign(Decision="mine").to_parquet("notes/part-000000.parquet")
    Path("link.csv").symlink_to("new.csv")
    before = files()
    assert message in refusal("score", "loans.gpuprior", *arguments)
    assert files() == before


@pytest.mark.parametrize(("call", "number"), [("fsync", errno.ENOSPC), ("makedirs", errno.EROFS)])
def test_a_full_disk_or_read_only_folder_keeps_the_old_output(workspace, monkeypatch, call, number):
    succeed("score", "loans.gpuprior", "new.csv", "--out", "out.parquet")
    before = files()

    def fail(*args, **options):
        raise OSError(number, os.strerror(number))

    monkeypatch.setattr(os, call, fail)
    assert os.strerror(number) in refusal(
        "score", "loans.gpuprior", "train.csv", "--out", "out.parquet", "--overwrite"
    )
    assert os.strerror(number) in refusal("train", "job.toml", "--set", "model.max_depth=1")
    assert files() == before


def test_too_many_classes_are_refused():
    with pytest.raises(InputError, match="more than 1,000 classes"):
        PriorClassifier().fit(np.zeros((6000, 1)), [f"class {at % 1200}" for at in range(6000)])
