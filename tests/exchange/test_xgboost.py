"""To and from stock XGBoost."""

import json
import pickle
import re
import warnings
from contextlib import nullcontext
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import xgboost
from edges import edge_rows, scores, target_of, training_rows
from loans import JOB, QUICK, loans, refusal, split, succeed
from sklearn.metrics import log_loss

import gpuprior
from gpuprior import InputError, Prior, PriorClassifier, PriorRegressor, from_xgboost

X, y = split(loans())
NUMBERS = X.drop(columns="area").to_numpy(np.float32)
BAD = (y == "bad").to_numpy(int)


@pytest.mark.parametrize(
    "params",
    [
        {"objective": "binary:logistic"},
        {"objective": "binary:logistic", "booster": "dart", "rate_drop": 0.3},
        {"objective": "binary:logistic", "num_parallel_tree": 3, "subsample": 0.7},
        {"objective": "multi:softprob", "num_class": 2},
        {"objective": "multi:softprob", "num_class": 3, "num_parallel_tree": 2},
        {"objective": "reg:squarederror"},
        {"objective": "count:poisson"},
        {"objective": "reg:gamma"},
        {"objective": "reg:tweedie", "tweedie_variance_power": 1.2},
    ],
    ids=str,
)
@pytest.mark.filterwarnings("ignore:.*dart")
def test_an_imported_booster_scores_as_it_did(params, tmp_path):
    target = BAD + (params.get("num_class") == 3) * (X.age > 50) + (params["objective"] == "reg:gamma")
    booster = xgboost.train(params, xgboost.DMatrix(NUMBERS, target), 8)
    from_xgboost(booster).save(tmp_path / "model")
    model, expected = gpuprior.load(tmp_path / "model"), booster.predict(xgboost.DMatrix(NUMBERS))
    found = model.predict_proba(NUMBERS) if hasattr(model, "classes_") else model.predict(NUMBERS)
    np.testing.assert_allclose(
        found[:, 1] if found.ndim > expected.ndim else found, expected, rtol=2e-5, atol=1e-6
    )
    np.testing.assert_array_equal(
        model.apply(NUMBERS), booster.predict(xgboost.DMatrix(NUMBERS), pred_leaf=True)
    )


@pytest.mark.parametrize("one_hot", [1, 100])
def test_an_imported_booster_keeps_its_categories_and_its_best_round(one_hot):
    frame = X.assign(area=X.area.astype("category"), decade=(X.age // 10).astype("category"))
    fitted = xgboost.XGBClassifier(
        enable_categorical=True, max_cat_to_onehot=one_hot, early_stopping_rounds=5
    )
    fitted.fit(frame[:1000], BAD[:1000], eval_set=[(frame[1000:], BAD[1000:])], verbose=False)
    plain = X.assign(decade=X.age // 10)
    np.testing.assert_allclose(
        from_xgboost(fitted).predict_proba(plain[plain.columns[::-1]]), fitted.predict_proba(frame), atol=1e-6
    )


def test_an_imported_booster_takes_its_margin_by_name_or_by_position():
    margin = X.last_year.to_numpy() - 1
    booster = xgboost.train(
        {"objective": "binary:logistic"}, xgboost.DMatrix(NUMBERS, BAD, base_margin=margin), 5
    )
    expected = booster.inplace_predict(NUMBERS, base_margin=margin)
    by_place = from_xgboost(booster, Prior(margin=0)).predict_proba(np.column_stack([margin, NUMBERS]))
    by_name = from_xgboost(booster, Prior(margin="m")).predict_proba(
        pd.DataFrame(NUMBERS, columns=list("abcd")).assign(m=margin)
    )
    np.testing.assert_allclose([by_place[:, 1], by_name[:, 1]], [expected, expected], atol=1e-6)


@pytest.mark.parametrize(
    ("params", "targets", "message"),
    [
        ({"objective": "rank:pairwise"}, 1, "rank:pairwise"),
        ({"booster": "gblinear"}, 1, "gblinear"),
        ({}, 2, "several targets"),
        (
            {"objective": "multi:softprob", "num_class": 2, "multi_strategy": "multi_output_tree"},
            1,
            "Vector leaves",
        ),
    ],
)
@pytest.mark.filterwarnings("ignore:.*gblinear")
def test_an_unsupported_booster_is_refused_by_name(params, targets, message):
    booster = xgboost.train(params, xgboost.DMatrix(NUMBERS, np.tile(BAD[:, None], targets)), 2)
    with pytest.raises(InputError, match=message):
        from_xgboost(booster)


@pytest.mark.parametrize("prior", [None, Prior(margin="old")])
def test_calibrating_an_imported_booster_on_new_rows_lowers_its_loss(prior):
    def part(seed):
        rows, target = split(loans(3000, seed))
        return rows[["income", "age"]].assign(**{"old": rows.last_year} if prior else {}), (
            target == "bad"
        ).to_numpy(int)

    (rows, target), (new, new_target) = part(0), part(2)
    matrix = xgboost.DMatrix(rows[["income", "age"]], target, base_margin=rows.get("old"))
    model = from_xgboost(
        xgboost.train({"objective": "binary:logistic", "eta": 0.02, "max_depth": 3}, matrix, 10),
        prior,
        device="cpu",
    )
    before, leaves = log_loss(new_target, model.predict_proba(new)), model.apply(new)
    assert log_loss(new_target, model.calibrate(*part(1)).predict_proba(new)) < before - 0.03
    np.testing.assert_array_equal(model.apply(new), leaves)
    if prior:
        np.testing.assert_array_equal(model.base_margin(new), new.old)


@pytest.mark.parametrize(
    ("model", "target"),
    [
        (PriorClassifier(prior=Prior(column="last_year"), positive="bad", densities={"age": "normal"}), y),
        (PriorClassifier(), y + (X.age > 50).astype(str)),
        (PriorRegressor(task="count", prior=Prior(exposure="amount")), BAD),
        (PriorRegressor(), X.amount * BAD),
    ],
)
def test_the_exported_booster_scores_as_the_model_does(model, target):
    model.set_params(**QUICK).fit(X, target)
    booster, matrix = model.to_xgboost(), model.transform(X)
    expected = model.predict_proba(X) if hasattr(model, "classes_") else model.predict(X)
    expected = expected[:, 0] if expected.shape[1:] == (2,) else expected
    given = xgboost.DMatrix(matrix, base_margin=model.base_margin(X))
    np.testing.assert_allclose(booster.predict(given), expected, rtol=1e-4, atol=1e-4)
    np.testing.assert_array_equal(booster.predict(given, pred_leaf=True), model.apply(X))
    if model.prior is None:
        np.testing.assert_allclose(booster.inplace_predict(matrix), expected, rtol=1e-4, atol=1e-4)


def test_export_writes_a_booster_and_all_that_is_needed_to_feed_it(workspace):
    assert "base_margin" in succeed("export", "loans.gpuprior", "--out", "stock.ubj").err
    beside = json.loads((workspace / "stock.gpuprior.json").read_text())
    columns = [
        X[own["name"]].map(own["levels"].index) if own["levels"] else X[own["name"]]
        for own in beside["features"]
    ]
    margin = beside["prior"]["intercept"][0] + beside["prior"]["slope"] * np.log(
        X.last_year / (1 - X.last_year)
    )
    found = xgboost.Booster(model_file="stock.ubj").inplace_predict(
        np.column_stack(columns), base_margin=margin.to_numpy()
    )
    np.testing.assert_allclose(found, gpuprior.load("loans.gpuprior").predict_proba(X)[:, 0], atol=1e-5)
    assert "exists already" in refusal("export", "loans.gpuprior", "--out", "stock.ubj")


def test_a_job_can_calibrate_an_existing_booster(workspace):
    rows, target = split(loans(seed=5))
    matrix = xgboost.DMatrix(rows[["income", "age"]], target == "bad")
    xgboost.train({"objective": "binary:logistic", "eta": 0.02}, matrix, 5).save_model("old.ubj")
    succeed("train", "job.toml", "--set", "model.booster=old.ubj")
    described = json.loads(succeed("inspect", "loans.gpuprior", "--json").out)
    assert (described["trees"], described["positive"]) == (5, "bad")
    assert described["held_out_loss"]["calibrated"] < described["held_out_loss"]["trees"] - 0.02


KEPT = Path(__file__).parent / "kept"
SMALL = {"n_estimators": 6, "max_depth": 3}
PAIR = X[["income", "age"]]


@pytest.mark.parametrize("version", ["1.7", "2.1", "3.0"])
def test_files_of_older_versions_score_as_they_did_there(version):
    rows = pd.read_csv(KEPT / "rows.csv").astype({"grade": "category"})
    expected = json.loads((KEPT / version / "scores.json").read_text())
    assert len(expected) == 6
    for name, own in expected.items():
        unrecorded = {"missing": -999} if name == "sentinel.json" and version != "1.7" else {}
        found = scores(from_xgboost(KEPT / version / name, **unrecorded), rows)
        np.testing.assert_allclose(found, own, atol=1e-6, err_msg=name)


def test_categories_without_names_come_from_the_user_or_are_refused(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    file, plain = KEPT / "2.1" / "categories.json", pd.read_csv(KEPT / "rows.csv")
    expected = json.loads((KEPT / "2.1" / "scores.json").read_text())["categories.json"]
    for categories in ({"grade": [1, 2, 3, 7]}, plain.astype({"grade": "category"})):
        np.testing.assert_allclose(
            scores(from_xgboost(file, categories=categories), plain), expected, atol=1e-6
        )
    for rows in (plain, plain[:1].astype({"grade": "category"})):
        with pytest.raises(InputError, match="categories="):
            from_xgboost(file).predict(rows)
    assert "--categories" in refusal("score", file, KEPT / "rows.csv", "--out", "out.csv")
    Path("levels.json").write_text('{"grade": [1, 2, 3, 7]}')
    succeed("import", file, "--out", "m", "--categories", "levels.json")
    succeed("score", "m", KEPT / "rows.csv", "--out", "out.csv")
    np.testing.assert_allclose(pd.read_csv("out.csv")[["p_0", "p_1"]], expected, atol=1e-6)


def test_the_old_binary_format_and_a_pickle_are_named(tmp_path):
    with pytest.raises(InputError, match="old binary format"):
        from_xgboost(KEPT / "1.7" / "old.model")
    (tmp_path / "model.pkl").write_bytes(pickle.dumps(xgboost.XGBClassifier()))
    assert "is a pickle" in refusal("inspect", tmp_path / "model.pkl")


def test_stored_categories_match_only_as_they_are_stored():
    levels = ["", " a", "1", "1.0", "NA", "Yes", "a"]
    frame = pd.DataFrame({"c": pd.Categorical.from_codes(np.arange(700) % 7, levels)})
    fitted = xgboost.XGBRegressor(enable_categorical=True).fit(frame, frame.c.cat.codes)
    model = from_xgboost(fitted)
    np.testing.assert_allclose(model.predict(frame.astype(str)), fitted.predict(frame), atol=1e-4)
    np.testing.assert_array_equal(*(model.predict(pd.DataFrame({"c": [own, "a"]})) for own in ("YES", None)))


def test_a_bare_array_holds_codes_as_it_does_for_xgboost():
    frame = pd.DataFrame({"c": pd.Categorical(1 + np.arange(300) % 3)})
    fitted = xgboost.XGBRegressor(enable_categorical=True).fit(frame, frame.c.cat.codes)
    codes = np.array([[0.0], [1.0], [2.0]])
    np.testing.assert_allclose(
        from_xgboost(fitted).predict(codes), fitted.predict(codes, validate_features=False), atol=1e-5
    )


def test_categories_that_are_not_ascii_are_right_or_refused():
    frame = pd.DataFrame({"c": pd.Categorical(np.tile(["Zürich", "Genève", "Bern"], 100))})
    fitted = xgboost.XGBRegressor(enable_categorical=True).fit(frame, frame.c.cat.codes)
    whole = b"utf8_bytes" in fitted.get_booster().save_raw("json")
    with nullcontext() if whole else pytest.raises(InputError, match="not ASCII"):
        np.testing.assert_allclose(from_xgboost(fitted).predict(frame), frame.c.cat.codes, atol=0.01)
    found = from_xgboost(fitted, categories=frame).predict(frame.astype(str))
    np.testing.assert_allclose(found, frame.c.cat.codes, atol=0.01)


@pytest.mark.parametrize("sentinel", [0.0, 0.1, -999.0])
def test_a_sentinel_is_missing_wherever_it_rounds_to(sentinel, device):
    rows = PAIR.assign(income=PAIR.income.mask(BAD == 1, sentinel).where(X.age > 30, sentinel + 1e-9))
    fitted = xgboost.XGBClassifier(**SMALL, missing=sentinel).fit(rows, BAD)
    np.testing.assert_allclose(
        scores(from_xgboost(fitted, device=device), rows), scores(fitted, rows), atol=1e-6
    )


def test_a_booster_of_sparse_rows_scores_dense_ones_as_the_refusal_advises():
    sparse = scipy.sparse.csr_matrix(np.eye(8)[X.age // 10])
    fitted = xgboost.XGBClassifier(**SMALL).fit(sparse, BAD)
    with pytest.raises(InputError, match="missing=0"):
        from_xgboost(fitted).predict(sparse)
    found = scores(from_xgboost(fitted, missing=0), sparse.toarray())
    np.testing.assert_allclose(found, scores(fitted, sparse), atol=1e-6)


def test_a_reweighted_booster_decides_only_once_it_is_calibrated(tmp_path):
    fitted = xgboost.XGBClassifier(**SMALL, scale_pos_weight=20).fit(PAIR[:500], BAD[:500])
    from_xgboost(fitted, costs={"pass": {1: 1}, "stop": {0: 1}}).save(tmp_path / "m")
    model = gpuprior.load(tmp_path / "m")
    np.testing.assert_allclose(scores(model, PAIR), scores(fitted, PAIR), atol=1e-6)
    with pytest.raises(InputError, match="scale_pos_weight"):
        model.decide(PAIR)
    assert model.calibrate(PAIR[500:], BAD[500:]).decide(PAIR).p_1.mean() == pytest.approx(
        BAD.mean(), abs=0.02
    )


@pytest.mark.parametrize("trained_on", ["rates", "totals"])
def test_an_exposure_needs_to_be_told_how_the_booster_was_trained(trained_on):
    years = X.amount / 100
    claims = np.random.default_rng(0).poisson(0.2 * years)
    as_rates = xgboost.DMatrix(PAIR, claims / years, weight=years)
    matrix = as_rates if trained_on == "rates" else xgboost.DMatrix(PAIR, claims, base_margin=np.log(years))
    booster = xgboost.train({"objective": "count:poisson"}, matrix, 5)
    with pytest.raises(InputError, match="base_score"):
        from_xgboost(booster, Prior(exposure="years"))
    found = from_xgboost(booster, Prior(exposure="years"), trained_on=trained_on).predict(
        PAIR.assign(years=years)
    )
    np.testing.assert_allclose(
        found, booster.predict(matrix) * (years if trained_on == "rates" else 1), rtol=1e-5
    )


def test_a_nameless_booster_learns_its_names_when_it_is_calibrated():
    fitted = xgboost.XGBClassifier(**SMALL, monotone_constraints=(-1, 0)).fit(
        PAIR.to_numpy()[:500], BAD[:500]
    )
    model = from_xgboost(fitted, costs={"pass": {1: "1"}, "stop": {0: 30}}).calibrate(PAIR[500:], BAD[500:])
    pd.testing.assert_frame_equal(model.decide(PAIR[["age", "income"]]), model.decide(PAIR))
    assert model.inspect()["monotone_constraints"] == {"income": -1}


def test_a_cut_at_the_best_round_is_told_and_can_be_undone(caplog):
    matrix = xgboost.DMatrix(PAIR, BAD)
    booster = xgboost.train({"objective": "binary:logistic", "num_parallel_tree": 2}, matrix, 10)
    booster.best_iteration = 2
    for rounds, used in ((None, 3), ("all", 10), (7, 7)):
        found = scores(from_xgboost(booster, rounds=rounds), PAIR)[:, 1]
        np.testing.assert_allclose(found, booster.predict(matrix, iteration_range=(0, used)), atol=1e-6)
    assert caplog.text.count("Using 3 of the model's 10 rounds") == 1
    with pytest.raises(InputError, match="from 1 to"):
        from_xgboost(booster, rounds=11)


def test_a_job_with_no_calibration_leaves_its_booster_as_it_is(workspace):
    fitted = xgboost.XGBClassifier(**SMALL).fit(PAIR, BAD)
    fitted.save_model("old.json")
    Path("job.toml").write_text(JOB.replace('column = "last_year"', ""))
    succeed("train", "job.toml", "--set", "model.booster=old.json", "--set", "model.calibration=none")
    np.testing.assert_allclose(
        scores(gpuprior.load("loans.gpuprior"), PAIR)[:, ::-1], scores(fitted, PAIR), atol=1e-6
    )


def test_an_imported_model_must_beat_the_rows_own_base_rate_not_its_base_score():
    rare, noise = BAD * (X.age > 60), np.random.default_rng(0).normal(size=(len(X), 2))
    fitted = xgboost.XGBClassifier(n_estimators=20, max_depth=1, base_score=0.5).fit(noise[::-1], rare)
    assert from_xgboost(fitted).evaluate(noise, rare)["verdicts"]["skill"]["good"] is not True


@pytest.mark.parametrize("form", ["json", "ubj"])
@pytest.mark.parametrize("target", [y, y + (X.age > 60).astype(str)], ids=["two", "four"])
def test_an_export_has_names_and_the_bare_base_score_that_older_versions_need(target, form, tmp_path):
    rows = X.rename(columns={"age": "age [years]"})
    model = PriorClassifier(**QUICK).fit(rows, target)
    model.export(path := tmp_path / f"stock.{form}")
    assert re.search(rb'(?s)base_score(": "|SL.{8})\d\.\d{8}E', path.read_bytes())
    booster = xgboost.Booster(model_file=path)
    assert booster.feature_names == ["income", "age _years_", "area", "last_year", "amount"]
    found = booster.inplace_predict(model.transform(rows)).reshape(len(rows), -1)
    np.testing.assert_allclose(found, scores(model, rows)[:, -found.shape[1] :], atol=1e-5)


@pytest.mark.parametrize("seed", range(3))
def test_every_row_reaches_xgboosts_own_leaf(seed):
    rows, signal = training_rows(seed)
    rows = rows.drop(columns="text")
    fitted = xgboost.XGBClassifier(
        n_estimators=8, enable_categorical=True, max_cat_to_onehot=1 + 9 * (seed % 2)
    )
    splits = fitted.fit(rows, target_of(signal, "several")).get_booster().trees_to_dataframe()
    edges = edge_rows(
        seed, rows, lambda name: splits.Split[splits.Feature == name].astype(float), missing=False
    )
    as_missing = edges.assign(grade=edges.grade.cat.set_categories(rows.grade.cat.categories))
    np.testing.assert_array_equal(from_xgboost(fitted).apply(edges), fitted.apply(as_missing))


def test_an_export_has_every_table_that_older_versions_own_files_have(tmp_path):
    def keys(value, path=()):
        value = value[0] if isinstance(value, list) and value else value
        inner = value.items() if isinstance(value, dict) else ()
        return {path}.union(*(keys(own, (*path, key)) for key, own in inner if key != "attributes"))

    PriorRegressor(**QUICK, task="count").fit(PAIR, BAD).export(tmp_path / "stock.json")
    theirs = set().union(*(keys(json.loads(own.read_text())) for own in KEPT.glob("*/binary.json")))
    optional = ("learner", "gradient_booster", "model", "gbtree_model_param", "size_leaf_vector")
    assert theirs - keys(json.loads((tmp_path / "stock.json").read_text())) == {optional}
    assert b"poisson_regression_param" in (tmp_path / "stock.json").read_bytes()


def test_an_export_that_needs_encoded_rows_is_not_scored_on_raw_ones(tmp_path):
    PriorClassifier(**QUICK).fit(PAIR.assign(age=PAIR.age + 1.7e9), BAD).export(tmp_path / "shifted.json")
    with pytest.raises(InputError, match="gpuprior exported"):
        from_xgboost(tmp_path / "shifted.json")
    (model := PriorClassifier(**QUICK).fit(PAIR, BAD)).export(tmp_path / "plain.json")
    np.testing.assert_allclose(
        scores(from_xgboost(tmp_path / "plain.json"), PAIR), scores(model, PAIR), atol=1e-6
    )


def test_calibration_learns_the_true_base_rate_and_stops_at_classes_in_the_wrong_order():
    fitted = xgboost.XGBClassifier(**SMALL, base_score=0.9).fit(PAIR[:500], BAD[:500])
    losses = from_xgboost(fitted).calibrate(PAIR[500:], BAD[500:]).inspect()["held_out_loss"]
    assert losses["base rate"] == pytest.approx(log_loss(BAD[500:], np.full(1000, BAD[500:].mean())))
    assert losses["trees"] == pytest.approx(log_loss(BAD[500:], scores(fitted, PAIR[500:])), rel=1e-5)
    with pytest.raises(gpuprior.CheckError, match="wrong order"):
        from_xgboost(fitted, classes=["bad", "good"]).calibrate(PAIR[500:], y[500:])


@pytest.mark.skipif(xgboost.__version__ < "3.5", reason="older versions cannot train on them")
@pytest.mark.parametrize("kind", ["uint8", "uint16", "uint32"])
def test_unsigned_categories_above_the_signed_range_keep_their_names(kind):
    rows = pd.DataFrame({"code": (np.iinfo(kind).max - BAD).astype(kind)}).astype("category")
    fitted = xgboost.XGBClassifier(n_estimators=3, enable_categorical=True).fit(rows, BAD)
    np.testing.assert_allclose(
        from_xgboost(fitted).predict_proba(rows), fitted.predict_proba(rows), atol=1e-6
    )


def with_categories():
    rows = X.astype({"area": "category"})
    matrix, params = xgboost.DMatrix(rows, BAD, enable_categorical=True), {"objective": "binary:logistic"}
    return rows, matrix, params, xgboost.train(params, matrix, 12)


def test_categorical_splits_that_were_pruned_away_are_left_behind():
    rows, matrix, params, whole = with_categories()
    pruning = params | {"process_type": "update", "updater": "prune", "gamma": 5}
    with warnings.catch_warnings(action="ignore"):
        pruned = xgboost.train(pruning, matrix, 12, xgb_model=whole)
    model = from_xgboost(pruned)
    np.testing.assert_allclose(model.predict_proba(rows)[:, 1], pruned.predict(matrix), atol=1e-6)
    exported = model.to_xgboost().inplace_predict(model.transform(rows))
    np.testing.assert_allclose(exported, pruned.predict(matrix), atol=1e-6)


@pytest.mark.parametrize(
    ("found", "put"),
    [
        (r'"left_children":\[1', '"left_children":[-7'),
        (r'"categories_segments":\[0', '"categories_segments":[-7'),
        (r'"categories_segments":\[0', '"categories_segments":[1'),
        (r'"num_parallel_tree":"1"', '"num_parallel_tree":"1000"'),
        (r'"num_feature":"5","num_target"', '"num_feature":"1000","num_target"'),
        (r'"gbtree_model_param":{.*?}', '"gbtree_model_param":null'),
    ],
)
def test_a_damaged_file_is_refused(found, put, tmp_path):
    text, changes = re.subn(found, put, with_categories()[-1].save_raw("json").decode(), count=1)
    (tmp_path / "model.json").write_text(text)
    assert changes
    with pytest.raises(InputError, match=r"not a whole model|cannot be used"):
        from_xgboost(tmp_path / "model.json")
