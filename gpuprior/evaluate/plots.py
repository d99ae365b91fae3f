"""An evaluation's plots. Users' text is drawn as it is, never as mathematics."""

import base64
import io
import warnings
from collections.abc import Mapping
from typing import Any

import matplotlib as mpl
import matplotlib.figure
import matplotlib.ticker
import numpy as np

from gpuprior.errors import printable
from gpuprior.evaluate.findings import Findings
from gpuprior.evaluate.metrics import deciles
from gpuprior.evaluate.sums import SPREAD_BINS

BLUE, GREY, ORANGE = "#1f5fa8", "#9aa3ad", "#d9822b"
_SIDES = (("before", "before calibration", ORANGE), ("after", "after calibration", BLUE))


class Figure(matplotlib.figure.Figure):
    """One that a notebook shows by itself, with or without pyplot."""

    def data_url(self) -> str:
        image = io.BytesIO()
        # Text stays text, so the reader's browser finds the glyphs that Matplotlib's font lacks.
        with mpl.rc_context({"svg.fonttype": "none", "svg.hashsalt": "gpuprior"}), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Glyph|Matplotlib currently does not support")
            self.savefig(image, format="svg", metadata=dict.fromkeys(("Date", "Creator", "Format", "Type")))
        return "data:image/svg+xml;base64," + base64.b64encode(image.getvalue()).decode()

    def _repr_html_(self) -> str:
        return f'<img src="{self.data_url()}">'


class Figures(dict[str, Figure]):
    def _repr_html_(self) -> str:
        return "".join(own._repr_html_() for own in self.values())


def figures(result: Findings) -> Figures:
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
        rate = " rate" * bool(result.model["prior"]["exposure"])
        drawn["deciles"] = _reliability(result, f"predicted{rate}, by decile", f"observed{rate}")
    if "total_cost" in result:
        costs = {
            f'always "{result["best_constant_action"]}"': result["best_constant_cost"],
            "most probable class": result["most_probable_class_cost"],
            **({"the prior alone": result["prior_cost"]} if "prior_cost" in result else {}),
            **({"ranking by probability": result["ranking_cost"]} if "ranking_cost" in result else {}),
            **({"the incumbent": result["against"]["total_cost"]} if "against" in result else {}),
            "this model": result["total_cost"],
        }
        costs = {name: own for name, own in costs.items() if own is not None}
        drawn["costs"] = _bars(
            costs,
            "total cost",
            best="this model",
            form="{:,.0f}" if max(map(abs, costs.values())) > 100 else "{:.3g}",
        )
    unit = (
        "log-odds"
        if len(model["classes"]) == 2
        else "prediction"
        if model["task"] == "regression"
        else "log scale"
    )
    if result.importance:
        most = dict(list(result.importance.items())[:12])
        drawn["importance"] = _bars(most, f"mean size of contribution ({unit})", form="{:.3g}")
    for at, limit in enumerate(result.get("limits", ())):
        drawn[f"limit {at + 1}"] = _capacity(limit, result["expected_cost"])
    for column, segments in result.get("by", {}).items():
        if all("observed_over_expected" in own["intervals"] for own in segments.values()):
            drawn[f"by {column}"] = _by_segment(segments)
    if model["tuning"]:
        drawn["tuning"] = _tuning(model["tuning"])
    return Figures(drawn)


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
    low, high = min(0.0, *values.values()), max(0.0, *values.values())
    room = 0.45 * (high - low) or 1.0  # for the labels
    axes.set_xlim(low - room * (low < 0), high + room * (high > 0 or not low))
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


def _by_segment(segments: dict[str, dict[str, Any]]) -> Figure:
    figure, axes = _axes(0.8 + 0.22 * len(segments), "observed over expected")
    for at, own in enumerate(segments.values()):
        colour = ORANGE if own["verdicts"]["calibration"]["good"] is False else BLUE
        axes.plot(own["intervals"]["observed_over_expected"], [at, at], color=colour)
        axes.plot(own["observed_over_expected"], at, "o", color=colour, markersize=4)
    axes.axvline(1, linestyle=":", color=GREY, zorder=0)
    _label_rows(axes, list(segments), 30)
    return figure


def _capacity(limit: dict[str, Any], cost: float) -> Figure:
    figure, axes = _axes(3, f'allowed for "{limit["action"]}"', "least expected cost")
    axes.plot(
        *([own[key] for own in limit["curve"]] for key in ("allowed", "expected_cost")),
        "o-",
        color=GREY,
        markersize=3,
    )
    axes.plot(limit["allowed"], cost, "o", color=BLUE, label="this limit")
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_formatter(matplotlib.ticker.EngFormatter(sep=""))
    axes.legend(frameon=False)
    return figure


def waterfall(base: float, effects: Mapping[str, float], unit: str, most: int = 12) -> Figure:
    """From the base to one row's score, the largest steps first."""
    ranked = sorted(effects.items(), key=lambda pair: -abs(pair[1]))
    if len(ranked) > most:
        ranked[most - 1 :] = [(f"{len(ranked) - most + 1} others", sum(own for _, own in ranked[most - 1 :]))]
    steps = np.array([own for _, own in ranked])
    ends = base + steps.cumsum()
    figure, axes = _axes(0.9 + 0.3 * len(ranked), f"{unit}: from {base:.3g} to {ends[-1]:.3g}")
    bars = axes.barh(range(len(ranked)), steps, left=ends - steps, color=np.where(steps > 0, ORANGE, BLUE))
    axes.bar_label(bars, [f"{own:+.3g}" for own in steps], padding=3)
    axes.axvline(base, linestyle=":", color=GREY, zorder=0)
    axes.use_sticky_edges = False
    axes.margins(x=0.3)
    _label_rows(axes, [label for label, _ in ranked], 36)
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
