"""Time gpuprior and its rivals in one run, check that they agree, and write a table and a chart."""

import argparse
import logging
import platform
import re
from contextlib import suppress
from importlib import metadata
from itertools import groupby
from pathlib import Path

from matplotlib.figure import Figure

from benchmarks import (
    allocating,
    choices,
    default_job,
    explaining,
    features,
    fitting,
    imports,
    jobs,
    quality,
    scoring,
)
from benchmarks.timing import Setup
from gpuprior.cli.doctor import findings
from gpuprior.runtime import device, threads

PARTS = {
    "forests": scoring.forests,
    "variants": scoring.variants_and_costs,
    "inputs": scoring.inputs,
    "leaves": scoring.leaves,
    "imports": imports.libraries,
    "huge": imports.huge_trees,
    "contributions": explaining.contributions,
    "limits": allocating.allocations,
    "calibration": fitting.calibration,
    "fit": fitting.default_fit,
    "job": default_job.whole,
    "files": jobs.files,
    "start": jobs.start_up,
}
TABLES = {
    "features": features.table,
    "quality": quality.table,
    "insurance": quality.insurance,
    "choices": choices.table,
}
VERSIONS = ("xgboost", "numba", "numpy", "pandas", "pyarrow", "scikit-learn", "dask", "daal", "nvforest-cu13")


def machine(setup):
    processor, versions = platform.processor(), []
    with suppress(OSError, TypeError):
        processor = re.search("model name.*: (.*)", Path("/proc/cpuinfo").read_text())[1]
    for name in VERSIONS:
        with suppress(metadata.PackageNotFoundError):
            versions.append(f"{name} {metadata.version(name)}")
    found = dict(findings())
    hardware = f"{found['GPUs']} and {processor}" if setup.gpu else f"{processor}; {found['kernels']}"
    return f"{hardware}. Python {platform.python_version()}, {', '.join(versions)}."


def duration(seconds):
    return next(
        f"{seconds / unit:.3g} {name}"
        for unit, name in ((1, "s"), (1e-3, "ms"), (1e-6, "µs"))
        if seconds >= unit or name == "µs"
    )


def markdown(rows):
    lines = [f"| {' | '.join(map(str, row))} |" for row in rows]
    return "\n".join([lines[0], "|" + "---|" * len(rows[0]), *lines[1:]])


def cells(result):
    target = (
        ""
        if result.target is None
        else f"{result.target:.2g}×" + ", **missed**" * (result.ratio < result.target)
    )
    return (
        result.case,
        f"{result.rows:,}",
        duration(result.ours),
        result.rival,
        duration(result.theirs),
        f"{result.ratio:.3g}×",
        target,
    )


def chart(results, title):
    figure = Figure((9, 1.2 + 0.19 * len(results)), layout="constrained")
    axes = figure.subplots()
    colours = ["#c2410c" if own.ratio < (own.target or 0) else "#1f5fa8" for own in results]
    bars = axes.barh(range(len(results)), [own.ratio - 1 for own in results], left=1, color=colours)
    axes.bar_label(bars, [f"{own.ratio:.3g}×" for own in results], padding=2, fontsize=7)
    axes.set_yticks(range(len(results)), [f"{own.work}: {own.case}" for own in results], fontsize=7)
    axes.use_sticky_edges = False
    axes.margins(x=0.12)
    axes.set(xscale="log", ylim=(len(results), -1), xlabel="times the rival's speed; red misses its target")
    figure.suptitle(title, fontsize=7, wrap=True)
    return figure


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("--rows", type=int, default=1_000_000, help="the scale; try 100_000_000 on a GPU")
    parser.add_argument("--device", choices=["auto", "cpu", "cuda"], default="auto")
    parser.add_argument("--threads", type=int, default=threads.cores())
    parser.add_argument("--data", type=Path, help="a folder of the public sets, as NAME.csv.gz")
    parser.add_argument("--out", type=Path, default=Path(__file__).parent / "out")
    parser.add_argument("--only", nargs="+", choices=[*PARTS, *TABLES], default=[*PARTS, *TABLES])
    given = parser.parse_args()
    setup = Setup(given.rows, device.choose(given.device), given.threads, given.data, given.out)
    setup.out.mkdir(parents=True, exist_ok=True)
    logging.getLogger("gpuprior").setLevel(logging.ERROR)

    results, sections = [], [machine(setup)]
    with threads.limit(setup.threads):
        for part in (PARTS[name] for name in given.only if name in PARTS):
            for result in part(setup):
                print(result.work, *cells(result), sep=" | ", flush=True)
                results.append(result)
        works = list(dict.fromkeys(own.work for own in results))
        results.sort(key=lambda own: works.index(own.work))
        for work, own in groupby(results, lambda own: own.work):
            sections += [
                f"### {work}",
                markdown(
                    [
                        ("Case", "Rows", "gpuprior", "Rival", "Its time", "Speed-up", "Target"),
                        *map(cells, own),
                    ]
                ),
            ]
        for name in (name for name in given.only if name in TABLES):
            table = TABLES[name](setup).round(4)
            sections += [
                f"### {name.capitalize()}",
                markdown([tuple(table.columns.str.capitalize()), *table.itertuples(index=False)]),
            ]
            print(sections[-1])
    (setup.out / "results.md").write_text("\n\n".join(sections) + "\n")
    if results:
        chart(results, sections[0]).savefig(setup.out / "results.png", dpi=110)
    print(f"Written to {setup.out}")


if __name__ == "__main__":
    main()
