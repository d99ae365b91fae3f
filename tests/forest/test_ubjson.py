"""Our reading of XGBoost's binary form, against its own JSON."""

import json

import numpy as np
import pandas as pd
import pytest
import xgboost

from gpuprior import InputError, from_xgboost
from gpuprior.forest import ubjson

RNG = np.random.default_rng(0)
X = pd.DataFrame(
    {
        "größe": RNG.normal(size=400),
        "area": pd.Categorical(RNG.choice(["north", "south", "east", "west"], 400)),
        "code": pd.Categorical(RNG.choice([-7, 300, 70_000, 2**40], 400)),
    }
)
Y = RNG.integers(3, size=400)


def booster(rounds=3, **params):
    params |= {"objective": "multi:softprob", "num_class": 3, "max_cat_to_onehot": 1}
    return xgboost.train(params, xgboost.DMatrix(X, Y, enable_categorical=True), rounds)


def plain(value):
    """With lists for arrays, and floats at the precision at which XGBoost holds them."""
    if isinstance(value, dict):
        return {key: plain(own) for key, own in value.items()}
    if isinstance(value, list | np.ndarray):
        return list(map(plain, value))
    return np.float32(value) if isinstance(value, float | np.floating) else value


@pytest.mark.filterwarnings("ignore:.*dart")
@pytest.mark.parametrize(
    "params", [{}, {"booster": "dart", "rate_drop": 0.5}, {"rounds": 0}, {"rounds": 50, "max_depth": 1}]
)
def test_the_binary_form_holds_what_the_json_does(params):
    own = booster(**params)
    assert plain(ubjson.loads(bytes(own.save_raw("ubj")))) == plain(json.loads(own.save_raw("json")))


def test_a_file_that_is_cut_short_anywhere_or_runs_on_is_refused(tmp_path):
    saved, path = bytes(booster(1, max_depth=2).save_raw("ubj")), tmp_path / "model.ubj"
    for content in (*(saved[:end] for end in range(2, len(saved), 13)), saved * 2):
        path.write_bytes(content)
        with pytest.raises(InputError, match="not a whole model"):
            from_xgboost(path)
