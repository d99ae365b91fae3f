"""The steps of the method, each written once for NumPy and CuPy."""
