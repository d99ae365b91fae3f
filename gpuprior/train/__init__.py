"""Training: `pipeline.train` takes labelled rows to a model."""
