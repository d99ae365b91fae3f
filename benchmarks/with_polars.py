"""The default job as a user would write it in Polars: `with_polars.py none|onedal|xgboost FOLDER INPUT`.

With no model it still reads and encodes every row, and writes the same columns.
"""

import json
import sys
from pathlib import Path

import numpy as np
import polars as pl


def predictor(kind, folder):
    if kind == "none":
        return lambda X: 1 / (1 + abs(X[:, 1].astype(float)))
    import xgboost

    booster = xgboost.Booster(model_file=folder / "rival.ubj")
    if kind == "xgboost":
        return booster.inplace_predict
    from daal4py.mb import convert_model

    converted = convert_model(booster)
    return lambda X: converted.predict_proba(X)[:, 1]


def encoded(feature):
    column = pl.col(feature["name"])
    if feature["kind"] == "time":
        return column.dt.epoch("s")
    if feature["kind"] == "number" or feature["levels"] == ["false", "true"]:
        return column
    return column.cast(pl.Enum(feature["levels"]), strict=False).to_physical()


def main(kind, folder, source):
    features, predict = json.loads((folder / "features.json").read_text()), predictor(kind, folder)
    text = {
        own["name"]: pl.String
        for own in features
        if own["levels"] and own["levels"] != ["false", "true"] and own["kind"] == "category"
    }
    dates = {own["name"]: pl.Date for own in features if own["kind"] == "time"}
    rows = (
        pl.scan_csv(source, schema_overrides=text | dates)
        if source.endswith("csv")
        else pl.scan_parquet(source)
    )
    inputs = [encoded(own).cast(pl.Float32) for own in features]

    def scored(frame):
        p = np.asarray(predict(frame.select(pl.exclude("id", "amount")).to_numpy()), float)
        cost = pl.col("p_1") * 0.6 * pl.col("amount") - pl.col("p_0") * 0.15 * pl.col("amount")
        return frame.select("id", "amount", p_0=pl.Series(1 - p), p_1=pl.Series(p)).select(
            "id",
            "p_0",
            "p_1",
            prediction=(pl.col("p_1") > 0.5).cast(pl.Int64),
            decision=pl.when(cost <= 0).then(pl.lit("approve")).otherwise(pl.lit("decline")),
            expected_cost=cost.clip(upper_bound=0),
        )

    rows = rows.select("id", *inputs, amount="loan_amnt")
    schema = {
        "id": pl.Int64,
        "p_0": pl.Float64,
        "p_1": pl.Float64,
        "prediction": pl.Int64,
        "decision": pl.String,
        "expected_cost": pl.Float64,
    }
    rows.map_batches(scored, schema=schema, streamable=True).sink_parquet(
        folder / "theirs.parquet", compression="snappy"
    )


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]), sys.argv[3])
