"""Loops that stay loops under `jit`: one step is traced and compiled, and the graph holds one operator."""
