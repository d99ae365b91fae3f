"""Files on S3 and on the web, and the secrets in their URLs."""

import gzip
import zipfile
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow.parquet as pq
import pytest
from loans import loans, refusal, run, succeed

from gpuprior.data.batches import Batching
from gpuprior.data.spelling import Dialect
from gpuprior.errors import InputError
from gpuprior.files.location import Location
from gpuprior.files.sources import Reading, Source

pytest_plugins = ["stores"]


def score(source, out="scores", *options):
    return ["score", "loans.gpuprior", source, "--out", out, "--keep", "id", "--device", "cpu", *options]


def test_no_spelling_of_the_input_can_be_written_over(workspace, bucket, web):
    content = loans(30).to_parquet()
    Path("a.parquet").write_bytes(content)
    bucket.pipe("bank/in/a.parquet", content)
    web.files["/a.parquet"], web.headers["ETag"] = content, bucket.info("bank/in/a.parquet")["ETag"]
    for source, out in [
        ("s3://bank/in/a.parquet", "s3a://bank/in/a.parquet"),
        ("s3a://bank/in", "s3://bank/in/b.parquet"),
        ("s3://bank/in/a.parquet", "simplecache::s3://bank/in/a.parquet"),
        (f"http://{web.host}/a.parquet", "s3://bank/in/a.parquet"),
        ("a.parquet", f"local://{workspace}/a.parquet"),
        ("a.parquet", f"file:{workspace}/a.parquet"),
        (f"simplecache::file://{workspace}/a.parquet", "a.parquet"),
    ]:
        assert "Choose another path" in refusal(*score(source, out, "--overwrite")), out
    assert bucket.cat("bank/in/a.parquet") == Path("a.parquet").read_bytes() == content


def test_markers_empty_parts_and_brackets_on_s3(workspace, bucket):
    rows, prefix = loans(60), "bank/day[1]"
    for marker in ("", "/", "/k=1/", "/k=1", "/k=1_$folder$"):
        bucket.call_s3("put_object", Bucket="bank", Key=f"day[1]{marker}", Body=b"")
    parts = [pd.DataFrame().to_parquet(), rows[:30].to_parquet(), b"", rows[30:].to_parquet()]
    for at, content in enumerate(parts):
        bucket.pipe_file(f"{prefix}/k=1/{at}.parquet", content)
    bucket.pipe_file("bank/day1/k=1/0.parquet", parts[1])  # what the brackets would match as a glob
    for source in (prefix, f"{prefix}/*/*.parquet"):
        notices = succeed(
            *score(f"s3://{source}", "s3://bank/out[1]/a.parquet", "--overwrite", "--keep", "k")
        ).err
        assert 'Passed over as empty: "k=1/2.parquet".' in notices
        with bucket.open("bank/out[1]/a.parquet") as file:
            assert pd.read_parquet(file).id.tolist() == rows.id.tolist()
        bucket.invalidate_cache()


def test_empty_csv_parts_are_passed_over_in_a_folder_with_brackets(workspace):
    Path("in[1]").mkdir()
    parts = {"0.csv": b"", "1.csv.gz": gzip.compress(b""), "2.csv": Path("new.csv").read_bytes()}
    for name, content in parts.items():
        Path("in[1]", name).write_bytes(content)
    succeed(*score("in[1]/*.csv*"))
    assert len(pd.read_parquet("scores")) == 300


@pytest.mark.parametrize(
    ("header", "sized"), [("ETag", True), ("Last-Modified", True), (None, True), (None, False)]
)
def test_a_changed_file_of_the_same_size_is_another_input(workspace, web, header, sized):
    url, text, web.sized = f"http://{web.host}/new.csv", Path("new.csv").read_bytes(), sized
    web.files["/new.csv"], web.headers = text, {header: "Monday"} if header else {}
    succeed(*score(f"{url}?id=1&Signature=a"))
    assert "already finished" in succeed(*score(f"{url}?id=1&Signature=b")).err
    assert "another input" in refusal(*score(f"{url}?id=2"))
    web.files["/new.csv"], web.headers = (
        text.replace(b"north", b"south"),
        {header: "Friday"} if header else {},
    )
    assert "another input" in refusal(*score(f"{url}?id=1"))


def test_azures_blobs_of_one_size_are_told_apart():
    """adlfs has these keys, and quotes the tag only outside listings."""
    one, again, other = (
        Location.of("a").stamp({"size": 9, "etag": tag, "last_modified": 1})
        for tag in ("0x1", '"0x1"', "0x2")
    )
    assert one == again != other


@pytest.mark.parametrize("name", ["new.csv", "new.parquet"])
@pytest.mark.parametrize(("status", "after"), [(403, 0), (404, 0), (500, 1), (503, 3), (403, 4)])
def test_a_servers_error_is_explained_without_the_secrets(workspace, web, name, status, after):
    web.files = {"/new.csv": Path("new.csv").read_bytes(), "/new.parquet": loans(30).to_parquet()}
    answers, web.headers["ETag"] = iter([None] * after), "1"
    web.status = lambda request: next(answers, status)
    message = refusal(*score(f"http://me:hush@{web.host}/{name}?sig=hush"))
    assert message.startswith(f"Cannot read http://{web.host}/{name}: the server answered {status}")
    assert "hush" not in message


def test_no_secret_is_written_or_printed(workspace, web):
    web.files = {f"/{path.name}": path.read_bytes() for path in Path().iterdir()}
    train, new, model = (
        f"http://me:hush@{web.host}/{name}?sig=hush" for name in ("train.csv", "new.csv", "loans.gpuprior")
    )
    changes = {"data.train": train, "data.test": new, "data.score": new, "output.against": model}
    changes |= {"output.scores": "scores", "output.report": "report.html"}
    outcomes = [
        succeed("run", "job.toml", *(f"--set={key}={value}" for key, value in changes.items())),
        succeed("evaluate", model, new, "--json"),
        succeed("calibrate", model, new, "--out", "later.gpuprior"),
        run("evaluate", model, new, "--against", model.replace("loans", "absent")),
        run(*score(new, new.replace("new", "out"))),
        run(*score("nosuch://me:hush@host/a.csv")),
    ]
    assert "hush" not in repr(outcomes)
    for path in filter(Path.is_file, Path().rglob("*")):
        assert b"hush" not in path.read_bytes(), path
    for name in ("loans.gpuprior", "later.gpuprior"):
        assert b"hush" not in zipfile.ZipFile(name).read("model.json")


@pytest.mark.parametrize(
    ("url", "shown"),
    [
        ("https://hush@host/a.csv?hush", "https://host/a.csv"),
        ("sftp://me:hu@sh#1@host:22/a@b.csv", "sftp://host:22/a@b.csv"),
        ("ftp://me:hu?sh@host/a.csv", "ftp://host/a.csv"),
        ("s3://KEY:hu/sh+@bank/a.csv", "s3://bank/a.csv"),
        ("zip://a.csv::https://me:hush@host/a.zip?sig=hush", "zip://a.csv::https://host/a.zip"),
        ("abfss://box@bank.example/a.csv?sv=1&sig=hush", "abfss://box@bank.example/a.csv"),
        ("https://host/a.csv?by=me:1@bank&sig=hush", "https://host/a.csv"),
        ("http://host:80/a@b.csv", "http://host:80/a@b.csv"),
        ("s3://bank/part-?/at=1:2/a@b.csv", "s3://bank/part-?/at=1:2/a@b.csv"),
    ],
)
def test_a_url_is_shown_without_its_secrets(url, shown):
    assert (str(Location.of(url)), repr(Location.of(url))) == (shown, f"Location({shown!r})")
    assert str(InputError(f"Not '{url}', nor {url}.")) == f"Not '{shown}', nor {shown}."


def test_a_key_in_an_s3_url_is_not_quoted_back(workspace, bucket):
    assert "hush" not in refusal(*score("s3://KEY:hush/hush@bank/a.csv"))


def test_small_row_groups_are_read_together_and_keep_their_places(tmp_path):
    rows = loans(5000)
    rows.to_parquet(tmp_path / "a.parquet", row_group_size=10)
    partitions = Source.open(tmp_path / "a.parquet", Dialect()).partitions(wanted=2)
    tables = [table for own in partitions for table in Reading(own, ("id", "area"), Batching("cpu", 2))]
    assert [table.positions for table in tables] == [range(2500), range(2500, 5000)]
    assert tables[1].arrow("area").to_pylist() == rows.area[2500:].tolist()


def test_little_more_than_the_wanted_columns_is_fetched(tmp_path, web):
    rows = pd.DataFrame(np.random.default_rng(0).random((200_000, 8))).add_prefix("x")
    rows.assign(text=rows.x0.astype(str)).to_parquet(tmp_path / "a", row_group_size=50_000)
    web.files["/a.parquet"], web.headers["ETag"] = (tmp_path / "a").read_bytes(), "1"
    footer = pq.read_metadata(tmp_path / "a")
    needed = sum(
        footer.row_group(at).column(own).total_compressed_size for at in range(4) for own in (1, 5, 8)
    )
    source = Source.open(f"http://{web.host}/a.parquet", Dialect())
    readings = [Reading(own, ("x1", "x5", "text"), Batching("cpu", 3)) for own in source.partitions(wanted=4)]
    assert sum(len(table) for own in readings for table in own) == len(rows)
    assert web.sent < 1.2 * needed
