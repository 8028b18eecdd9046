"""Matrix products, dense and grouped: out = x @ w.T.

Weights take the matrix unit's fixed side and tokens its flexible side, so one kernel serves any token count; only
`prefill_fp8` has them the other way round. `w` is a stack of matrices, `parts` of them for each expert (gate and up),
whose products lie side by side in `out`. In a grouped product the rows of x are sorted by expert, and `tiles` comes
from `moe.routing.sort_routes`.
"""
