"""The scikit-learn front. It translates and calls, and holds no mathematics."""
