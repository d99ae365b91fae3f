"""Exact SHAP values of a forest. `plan.py` is the way in.

A leaf of value v has some distinct columns on its path. Let c[j] be 1 if the row passes all the
path's tests of column j, and b[j] the same for a row that it is compared with. The leaf then adds

    v · ∫ (c[j] − b[j]) · ∏ (b[i]·(1 − t) + c[i]·t) dt,    over t from 0 to 1 and i other than j,

to the contribution of column j. This is averaged over reference rows, or else each b[j] is replaced
by the share of training's cover that passes. The integrand is a polynomial, so Gauss-Legendre
quadrature with half as many points as columns is exact.

`tables.py` works that out beforehand for every c. `tour.py` works it out for each row. Either way,
every row meets every split in one order, so rows fill vector lanes and GPU warps with no branch.
"""
