"""What a model needs and what it learnt, as plain data: for `inspect` and for the report."""

import json
from dataclasses import asdict
from typing import Any

import numpy as np

from gpuprior.model import archive
from gpuprior.model.fitted import Model


def describe(model: Model) -> dict[str, Any]:
    classes, prior, history = model.target.classes, model.prior, model.history

    def by_class(values: Any) -> Any:
        return (
            dict(list(zip(map(str, classes), values, strict=True))[model.target.sorted_order])
            if classes
            else values[0]
        )

    def response(margin: tuple[float, ...]) -> list[float]:
        return model.loss.response(np.array(margin)[:, None])[:, 0].tolist()

    rules = [
        {
            "when": str(belief),
            "belief": by_class(belief.values(np.array(response(prior.base))).tolist()),
            "stated": [
                str(label) for label, value in zip(classes, belief.stated, strict=False) if value is not None
            ],
            "strength": belief.strength if belief.strength < np.inf else "inf",
            "training_rows": history.rule_rows[at] if history.rule_rows else None,
            "blend": by_class(response(prior.rule_margins[at])),
        }
        for at, belief in enumerate(prior.beliefs)
    ]
    costs = model.costs
    return {
        "sha256": archive.identity(model),
        "task": model.loss.task,
        "target": model.target.column,
        "classes": list(classes[model.target.sorted_order]),
        "positive": classes[1] if len(classes) == 2 else None,
        "columns": list(model.needs_to_decide),
        "features": [
            {"name": own.name, "kind": own.kind, "levels": list(own.levels), "origin": own.origin}
            for own in model.schema.features
        ],
        "densities": {model.schema.names[own.feature]: own.family for own in model.densities},
        "prior": {
            "base_rate": by_class(response(prior.base)),
            "column": list(prior.columns),
            "slope": prior.slope if prior.columns else None,
            "intercept": list(prior.intercept) if prior.columns else None,
            "margin": list(prior.margins),
            "exposure": prior.exposure,
            "negative_rate": prior.negative_rate if prior.negative_rate < 1 else None,
            "rules": rules,
        },
        "imported": asdict(model.imported) if model.imported else None,
        "trees": model.forest.trees,
        "leaves": len(model.forest.order.leaves),
        "training_rows": history.rows,
        "rounds": list(history.rounds),
        "calibration": None
        if history.calibration_strength is None
        else {"strength": history.calibration_strength, "slope": history.calibration_slope},
        "variants": {"count": len(model.variants.noise), "scale": model.variants.scale}
        if model.variants
        else {"count": 0, "scale": None},
        "costs": {str(action): by_class(row) for action, row in zip(costs.actions, costs.cells, strict=True)}
        if costs
        else None,
        "limits": list(map(str, costs.limits)) if costs else [],
        "reasons": json.loads(json.dumps(asdict(model.reasons), default=str)) if model.reasons else None,
        "held_out_loss": history.held_out,
        "settings": json.loads(json.dumps(history.settings, default=str)),
        "recalibrations": [asdict(own) for own in history.recalibrations],
        "monotone_constraints": dict(history.settings.get("xgb_params") or {}).get("monotone_constraints")
        or None,
        "importance": dict(
            sorted(
                zip(model.feature_names, model.forest.importance().tolist(), strict=True),
                key=lambda pair: -pair[1],
            )
        ),
        "tuning": list(history.tuning),
    }
