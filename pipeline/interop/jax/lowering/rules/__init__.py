"""The built-in rules, by kind. Importing this package declares them all.

A rule takes the operator's arguments in the order of its schema, defaults included. The interpreter casts
each result to torch's dtype and restores axes of length 1, so rules can ignore `dtype` and `keepdim`.
Rules are written to have torch's gradient, also at ties and at the bounds of a clamp.
"""

from pipeline.interop.jax.lowering.rules import (  # noqa: F401
    convolutions,
    draws,
    elementwise,
    indexing,
    linear_algebra,
    pooling,
    reductions,
    resampling,
    sequences,
    shapes,
    updates,
)
