"""Metrics that add up over partitions, their plots, and the page that shows them."""
