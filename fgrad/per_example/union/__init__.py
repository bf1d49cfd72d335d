"""Per-example gradients of graphs, from one pass over their disjoint union.

Graphs differ in size, so vmap cannot stack them. Their batch is one large graph instead, in which each row of
each tensor belongs to one example. `owners.py` follows that through every kernel, `cutting.py` cuts gradients
and losses by it, `sizes.py` keeps the union's sizes from Python, and `running.py` runs and checks the pass.
"""
