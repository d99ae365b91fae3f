"""The fitted model, its file, and what is told of it."""
