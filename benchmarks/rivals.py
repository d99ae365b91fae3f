"""One small adapter for each rival. Each gives a function from rows to probabilities, or None."""

import json
import sys
from functools import partial
from importlib.util import find_spec

from benchmarks.timing import race
from gpuprior.runtime.device import arrays_on


def one_dal(setup, booster):
    if setup.gpu or find_spec("daal4py") is None:
        return None
    import daal4py
    from daal4py.mb import convert_model

    trees = json.loads(booster.save_raw("json"))["learner"]["gradient_booster"]["model"]["trees"]
    if any(tree["categories"] for tree in trees):
        return None
    # It stores every tree as a complete one, so a deep branch would exhaust the memory.
    if max(line.count("\t") for dump in booster.get_dump() for line in dump.splitlines()) > 16:
        print("oneDAL is skipped: the trees are too deep for it.", file=sys.stderr)
        return None
    daal4py.daalinit(setup.threads)
    return convert_model(booster).predict_proba


def nv_forest(setup, booster, X):
    """At its best layout and chunk size on these very rows."""
    if not setup.gpu or find_spec("nvforest") is None:
        return None
    import nvforest

    path, cupy = setup.out / "rival.json", arrays_on("cuda")
    booster.save_model(path)
    models = [
        nvforest.load_model(str(path), device="gpu", layout=layout, precision="single")
        for layout in ("depth_first", "breadth_first", "layered")
    ]
    tried = [
        partial(model.predict_proba, chunk_size=chunk) for model in models for chunk in (1, 2, 4, 8, 16, 32)
    ]
    times, _ = race(setup, *(partial(call, X[:2_000_000]) for call in tried), seconds=0, least=2)
    best = tried[times.index(min(times))]
    return lambda rows: cupy.asarray(best(rows)).reshape(len(rows), -1)
