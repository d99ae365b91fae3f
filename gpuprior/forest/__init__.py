"""Forests: their layout, XGBoost's format, and the kernels that walk them on each device."""
