"""The parts of a model, each written once for NumPy and CuPy."""
