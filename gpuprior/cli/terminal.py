"""What the terminal shows. All of it is plain text, so no name in the data can act as markup."""

import logging
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from datetime import datetime
from typing import Any

from gpuprior.errors import printable, without_secrets


def say(text: str) -> None:
    """A result, on standard output."""
    encoding = sys.stdout.encoding or "utf-8"
    print(printable(text).encode(encoding, "backslashreplace").decode(encoding), flush=True)


def notice(text: str, level: int = logging.INFO) -> None:
    """On standard error. Where that is a log and not a terminal, each line has its time and its level."""
    stamp = f"{datetime.now().astimezone():%Y-%m-%dT%H:%M:%S%z} {logging.getLevelName(level)} "
    lines = printable(text).splitlines()
    print(
        *(lines if sys.stderr.isatty() else (stamp + line for line in lines)),
        sep="\n",
        file=sys.stderr,
        flush=True,
    )


def warning(text: str) -> None:
    notice(text, logging.WARNING)


class WithoutSecrets:
    """A stream for what others print, such as a mistyped command quoted back."""

    def __init__(self, stream: Any) -> None:
        self._stream = stream

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def write(self, text: str) -> int:
        return self._stream.write(without_secrets(text) if isinstance(text, str) else text)


class _Notices(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        notice(record.getMessage(), record.levelno)


def show_notices() -> None:
    log = logging.getLogger("gpuprior")
    log.handlers, log.propagate = [_Notices()], False
    log.setLevel(logging.INFO)


@contextmanager
def quietly() -> Iterator[None]:
    """For a first look at something, whose notices the second would repeat."""
    logging.disable(logging.WARNING)
    try:
        yield
    finally:
        logging.disable(logging.NOTSET)


@contextmanager
def progress(rows: int | None) -> Iterator[Callable[[int], None]]:
    """A bar on a terminal; in a log file, a line for each million rows or tenth of the job."""
    if not sys.stderr.isatty():
        done, step = 0, max(1_000_000, (rows or 0) // 10)

        def advance(more: int) -> None:
            nonlocal done
            if done // step < (done := done + more) // step:
                notice(f"Scored {done:,}{f' of {rows:,}' if rows else ''} rows.")

        yield advance
        return
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TimeRemainingColumn

    with Progress(
        "Scoring",
        BarColumn(),
        "{task.completed:,} rows",
        TimeRemainingColumn(),
        console=Console(stderr=True),
        transient=True,
    ) as bar:
        task = bar.add_task("", total=rows)
        yield lambda more: bar.advance(task, more)


def _cell(value: Any) -> str:
    if isinstance(value, dict):
        return ", ".join(f"{key}: {_cell(own)}" for key, own in value.items())
    if isinstance(value, list):
        return ", ".join(map(_cell, value))
    if isinstance(value, float):
        return f"{value:,.0f}" if abs(value) >= 10_000 else f"{value:.5g}"
    return f"{value:,}" if type(value) is int else "none" if value is None else str(value)


def table(rows: Iterable[Sequence[Any]], indent: str = "") -> str:
    cells = [[_cell(value) for value in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join(indent + "  ".join(map(str.ljust, row, widths, strict=True)).rstrip() for row in cells)


def _trees(model: dict[str, Any]) -> str:
    rounds, imported = model["rounds"], model["imported"]
    if imported:
        saved = f"{imported['saved_rounds']:,} rounds that {imported['library']} saved"
        return f"{model['trees']:,}, from {rounds[0]:,} of the {saved}"
    folds = f"{len(rounds)} folds that grew " * (len(rounds) > 1)
    return f"{model['trees']:,}, from {folds}{_cell(rounds)} rounds"


def _calibration(strength: float, slope: float) -> str:
    leaves = f"leaves refitted at strength {strength:g}" if strength else "leaves left as they grew"
    return f"{leaves}; the trees' sum is scaled by {slope:.3f}"


def _learnt(model: dict[str, Any]) -> list[tuple[str, Any]]:
    prior, calibration, variants = model["prior"], model["calibration"], model["variants"]
    lines = [
        ("base rate", prior["base_rate"] if not (prior["margin"] or model["imported"]) else None),
        ("prior column", prior["column"] and f"{_cell(prior['column'])}, with slope {prior['slope']:.3f}"),
        *((f"prior {key.replace('_', ' ')}", prior[key]) for key in ("margin", "exposure", "negative_rate")),
        *(
            (
                "prior rule",
                f"{rule['when']}: {_cell(rule['belief'])}, worth {_cell(rule['strength'])} rows; "
                f"{_cell(rule['training_rows'])} training rows make it {_cell(rule['blend'])}",
            )
            for rule in prior["rules"]
        ),
        ("monotone", model["monotone_constraints"]),
        ("densities", model["densities"]),
        ("trees", _trees(model)),
        (
            "not probabilities",
            (cause := (model["imported"] or {}).get("reweighted_by")) and f"because of {cause}",
        ),
        ("calibration", _calibration(**calibration) if calibration else "none"),
        ("variants", f"{variants['count']} at scale {variants['scale']:g}" if variants["count"] else "none"),
        (f"held-out {'log loss' if model['classes'] else 'deviance'}", model["held_out_loss"]),
        *(
            (
                "calibrated again",
                f"on {own['rows']:,} rows, with a held-out loss of: {_cell(own['held_out'])}",
            )
            for own in model["recalibrations"]
            if own["held_out"] != model["held_out_loss"]
        ),
    ]
    return [line for line in lines if line[1]]


def _tuning(grid: list[dict[str, Any]]) -> list[str]:
    if not grid:
        return []
    rows = [
        (*row["settings"].values(), row["mean"], row["standard_error"], "best" * row["best"]) for row in grid
    ]
    return [
        "Tuning",
        table([(*grid[0]["settings"], grid[0]["metric"], "standard error", ""), *rows], "  "),
        "",
    ]


def training(model: dict[str, Any], seconds: float, path: object) -> str:
    labels = [feature["name"] for feature in model["features"] if feature["kind"] == "category"]
    features = f"{len(model['features']):,} features ({len(labels):,} categorical)"
    done = f"Trained on {model['training_rows']:,} rows and" if model["training_rows"] else "Imported"
    heading = f"{done} {features} in {seconds:.1f} s"
    return "\n".join(
        [*_tuning(model["tuning"]), heading, table([*_learnt(model), ("model", str(path))], "  ")]
    )


def recalibration(model: dict[str, Any], seconds: float, path: object) -> str:
    found = model["recalibrations"][-1]
    losses = {"before": found["held_out"]["trees"], "after": list(found["held_out"].values())[-1]}
    lines = [
        (f"held-out {'log loss' if model['classes'] else 'deviance'}", losses),
        ("slope", found["slope"]),
        ("model", str(path)),
    ]
    advice = "\nThe loss did not fall. Prefer the new model only if the old one's totals were off."
    heading = f"Calibrated on {found['rows']:,} rows in {seconds:.1f} s"
    return f"{heading}\n{table(lines, '  ')}{advice * (losses['after'] > losses['before'])}"


def description(model: dict[str, Any]) -> str:
    facts = [
        (key, model[key]) for key in ("task", "target", "classes", "positive") if model[key] not in (None, [])
    ]
    costs: list[tuple[str, Any]] = [
        (
            f"cost of {action}",
            "; ".join(f"{_cell(own)} if the class is {label}" for label, own in each.items()),
        )
        for action, each in (model["costs"] or {}).items()
    ]
    costs += [("limit", own) for own in model["limits"]]
    reasons = {key: own for key, own in (model["reasons"] or {}).items() if own}
    groups = reasons.pop("groups", {})
    costs += [("reasons", "; ".join(f"{key} {_cell(own)}" for key, own in reasons.items()))] * bool(reasons)
    costs += [("reason group", f"{name}: {_cell(list(members))}") for name, members in groups.items()]
    features = {feature["name"]: feature for feature in model["features"]}

    def column(name: str) -> tuple[str, ...]:
        if name not in features:
            return name, "prior, cost or limit", "", ""
        levels = features[name]["levels"]
        more = f" and {len(levels) - 6:,} more" if len(levels) > 6 else ""
        return name, features[name]["kind"], f"{model['importance'][name]:.1%}", _cell(levels[:6]) + more

    columns = table([("column", "kind", "importance", "categories"), *map(column, model["columns"])], "  ")
    learnt = table([*facts, ("training rows", model["training_rows"]), *_learnt(model), *costs])
    return "\n".join([learnt, "", *_tuning(model["tuning"]), "Columns that scoring needs", columns])


def _limits(found: dict[str, Any]) -> list[str]:
    if "limits" not in found:
        return []
    keys = "limit", "allowed", "used", "price"
    gap = found["gap"] and f"at most {_cell(found['gap'])} above "
    return [
        "",
        table([keys, *([own[key] for key in keys] for own in found["limits"])], "  "),
        "  A price is what one more row, or one more unit of budget, would save.",
        f"  The expected cost is {_cell(found['expected_cost'])}, "
        f"which is {gap or ''}the least possible within these limits.",
    ]


def evaluation(result: Any) -> str:
    ranking = "auc", "gini", "ks", "average_precision"
    fit = "log_loss", "normalised_entropy", "brier", "rmse", "deviance"
    keys = [key for key in (*fit, *ranking, "calibration_error", "observed_over_expected") if key in result]
    keys += [
        key
        for key in (
            "total_cost",
            "savings_over_prior" if "prior_cost" in result else "savings",
            "savings_over_ranking",
        )
        if key in result
    ]

    def interval(key: str) -> str:
        return " to ".join(map(_cell, result["intervals"].get(key, ())))

    rival = result.get("against")
    rows = [
        (key.replace("_", " "), result[key], interval(key), *([rival[key]] if rival else [])) for key in keys
    ]
    lines = [
        f"Evaluated {result['rows']:,} rows of {result.source}",
        table([("", "", "95% interval", *([rival["name"]] if rival else [])), *rows], "  "),
    ]
    brief = [
        key
        for key in ("log_loss", "deviance", "gini", "observed_over_expected", "total_cost")
        if key in result
    ]
    for column, segments in result.get("by", {}).items():
        rows = [(label, own["rows"], *(own[key] for key in brief)) for label, own in segments.items()]
        lines += ["", table([(column, "rows", *(key.replace("_", " ") for key in brief)), *rows], "  ")]
    return "\n".join([*lines, *_limits(result), "", *(own["text"] for own in result.checked)])


def scoring(summary: dict[str, Any], out: object, record: object) -> str:
    speed = f"{summary['seconds']:.2f} s ({summary['rows_per_second']:,.0f} rows/s)"
    heading = f"Scored {summary['rows']:,} rows in {speed} on {summary['device']}"
    lines = [(key.replace("_", " "), summary.get(key)) for key in ("decisions", "predictions", "rows_reused")]
    return "\n".join(
        [
            heading,
            table(
                [*(line for line in lines if line[1]), ("scores", str(out)), ("summary", str(record))], "  "
            ),
            *_limits(summary),
        ]
    )
