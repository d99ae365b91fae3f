"""An evaluation's plots. Users' text is drawn as it is, never as mathematics."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from gpuprior.errors import printable
from gpuprior.evaluate.findings import Findings
from gpuprior.evaluate.metrics import SPREAD_BINS, deciles

BLUE, GREY, ORANGE = "#1f5fa8", "#9aa3ad", "#d9822b"
_SIDES = (("before", "before calibration", ORANGE), ("after", "after calibration", BLUE))


def figures(result: Findings) -> dict[str, Figure]:
    stages, model = result["loss_by_stage"], result.model
    drawn = {"stages": _bars(stages, result.loss_name, best=list(stages)[-1])}
    if model["classes"]:
        subject = (
            f'probability of "{model["positive"]}"'
            if len(model["classes"]) == 2
            else "probability of the likeliest class"
        )
        drawn |= {
            "reliability": _reliability(result, subject, "observed rate"),
            "spread": _spread(result, subject),
        }
    else:
        drawn["deciles"] = _reliability(result, "predicted, by decile", "observed")
    if "total_cost" in result:
        costs = {
            f'always "{result["best_constant_action"]}"': result["best_constant_cost"],
            "most probable class": result["most_probable_class_cost"],
            "least expected cost": result["total_cost"],
        }
        drawn["costs"] = _bars(
            costs,
            "total cost",
            best="least expected cost",
            form="{:,.0f}" if max(map(abs, costs.values())) > 100 else "{:.3g}",
        )
    drawn["importance"] = _bars(
        dict(list(model["importance"].items())[:12]), "share of the gain in training", form="{:.1%}"
    )
    if model["tuning"]:
        drawn["tuning"] = _tuning(model["tuning"])
    return drawn


def _axes(height: float, x: str, y: str = "") -> tuple[Figure, Any]:
    figure = Figure((5, height), layout="constrained")
    axes = figure.subplots()
    axes.spines[["top", "right"]].set_visible(False)
    axes.set_xlabel(printable(x), parse_math=False)
    axes.set_ylabel(y)
    return figure, axes


def _label_rows(axes: Any, labels: list[str], most: int) -> None:
    short = [printable(label if len(label) <= most else label[: most - 1] + "…") for label in labels]
    axes.set_yticks(range(len(labels)), short, parse_math=False)
    axes.set_ylim(len(labels) - 0.4, -0.6)


def _bars(values: Mapping[str, float], unit: str, best: str | None = None, form: str = "{:.4g}") -> Figure:
    figure, axes = _axes(0.7 + 0.3 * len(values), unit)
    bars = axes.barh(
        range(len(values)),
        list(values.values()),
        color=[BLUE if best in (name, None) else GREY for name in values],
    )
    axes.bar_label(bars, fmt=form, padding=3)
    axes.margins(x=0.25)
    axes.set_xticks([])
    axes.spines["bottom"].set_visible(False)
    _label_rows(axes, list(values), 36)
    return figure


def _sides(result: Findings) -> tuple[tuple[str, str, str], ...]:
    return _SIDES if result.model["calibration"] else (("after", "not calibrated", BLUE),)


def _reliability(result: Findings, x: str, y: str) -> Figure:
    figure, axes = _axes(3.8, x, y)
    shares = bool(result.model["classes"])
    for side, label, colour in _sides(result):
        points = deciles(result.sums[f"curve {side}"], shares=shares)
        errors = np.array([points["observed"] - points["low"], points["high"] - points["observed"]]).clip(0)
        axes.errorbar(
            points["predicted"],
            points["observed"],
            errors,
            fmt="o-",
            color=colour,
            label=label,
            markersize=4,
            linewidth=1.2,
            capsize=2,
        )
    limits = axes.get_xlim()
    axes.plot(limits, limits, ":", color=GREY, label="perfect", zorder=0)
    axes.legend(frameon=False)
    return figure


def _spread(result: Findings, subject: str) -> Figure:
    figure, axes = _axes(3.8, subject, "share of rows")
    for side, label, colour in _sides(result):
        shares = result.sums[f"spread {side}"] / result.sums["weight"]
        axes.stairs(
            shares,
            np.linspace(0, 1, SPREAD_BINS + 1),
            color=colour,
            label=label,
            fill=side == "after",
            alpha=0.75,
            linewidth=1.5,
        )
    axes.legend(frameon=False)
    return figure


def _tuning(table: list[dict[str, Any]]) -> Figure:
    table = sorted(table, key=lambda row: row["mean"])[:20]
    figure, axes = _axes(
        1 + 0.28 * len(table),
        f"resampled {table[0]['metric'].replace('_', ' ')} ± 1 standard error",
        ", ".join(table[0]["settings"]),
    )
    for at, row in enumerate(table):
        axes.errorbar(
            row["mean"],
            at,
            xerr=row["standard_error"],
            fmt="o",
            color=BLUE if row["best"] else GREY,
            capsize=2,
        )
    _label_rows(axes, [", ".join(map(str, row["settings"].values())) for row in table], 36)
    return figure
