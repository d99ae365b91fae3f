"""The least costly actions that keep some limits. `solve.py` is the way in.

Give each limit a price, and let each row take the action of least `cost + price · use`. `prices.py`
finds the prices at which the limits hold, if a row may be shared among actions. Those prices also
prove how little any allocation can cost. `rounding.py` then gives each row one action,
and `search.py` improves on that where few rows share a budget.

It all runs in one process and in the input's order, so no partitioning can change a decision.
"""
