"""L-BFGS for smooth convex losses.

SciPy's L-BFGS-B spent twice as long on each step as our kernels spend on its gradient, much of
that in BLAS threads that kept spinning against ours. `einsum` starts none.
"""

from collections import deque
from collections.abc import Callable, Iterable

import numpy as np

Objective = Callable[[np.ndarray], tuple[float, np.ndarray]]
Corrections = deque[tuple[np.ndarray, np.ndarray, float]]  # a step, the gradient's change, their product

MEMORY = 20
MOST_STEPS = 300
MOST_RETREATS = 12
FLAT = 1e-9  # a loss that promises to fall by less is at its minimum


def dot(a: np.ndarray, b: np.ndarray) -> float:
    return float(np.einsum("i,i", a, b))


def minimise(
    objective: Objective,
    start: np.ndarray,
    curvature: np.ndarray,
    tolerance: float,
    corrections: Corrections | None = None,
) -> np.ndarray:
    """Stop when two steps running each add less than `tolerance` to the gain so far.

    `curvature` is a guess at the Hessian's diagonal. Any `corrections` are used, and added to.
    """
    at, (value, gradient) = start, objective(start)
    first, slow = value, 0
    corrections = deque(maxlen=MEMORY) if corrections is None else corrections
    for _ in range(MOST_STEPS):
        direction = -_solve(corrections, curvature, gradient)
        slope, length = dot(gradient, direction), 1.0
        if not slope < -FLAT:
            break
        for _ in range(MOST_RETREATS):
            new_value, new_gradient = objective(at + length * direction)
            if new_value <= value + 1e-4 * length * slope:
                break
            parabola = -slope * length / (2 * (new_value - value - slope * length))
            length *= min(0.5, max(0.01, parabola)) if np.isfinite(new_value) else 0.01
        else:  # rounding hides any further gain
            break
        step, change = length * direction, new_gradient - gradient
        if (product := dot(step, change)) > 0:
            corrections.append((step, change, product))
        slow = slow + 1 if value - new_value < tolerance * (first - new_value) else 0
        at, value, gradient = at + step, new_value, new_gradient
        if slow == 2:
            break
    return at


def with_added_diagonal(
    corrections: Iterable[tuple[np.ndarray, np.ndarray, float]], added: np.ndarray | float
) -> Corrections:
    """The corrections of the same steps, had `added` been on the Hessian's diagonal."""
    pairs = ((step, change + added * step) for step, change, _ in corrections)
    return deque(
        ((step, change, product) for step, change in pairs if (product := dot(step, change)) > 0), MEMORY
    )


def _solve(corrections: Corrections, curvature: np.ndarray, gradient: np.ndarray) -> np.ndarray:
    """The inverse Hessian times the gradient, by the two-loop recursion."""
    found, shares = gradient.copy(), []
    for step, change, product in reversed(corrections):
        shares.append(dot(step, found) / product)
        found -= shares[-1] * change
    found /= curvature
    if corrections:
        _, change, product = corrections[-1]
        found *= product / dot(change, change / curvature)
    for step, change, product in corrections:
        found += (shares.pop() - dot(change, found) / product) * step
    return found
