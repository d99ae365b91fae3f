"""Evaluation: `pipeline.evaluate` adds up the metrics; the rest tell and draw them."""
