"""Inductor for the CPU, step by step, so that its result can be stored and then loaded without it.

`lowering` gets Inductor's source for a graph, `wrapper` splits that into Python and C++, and `cpp` builds the
C++. Importing Inductor takes seconds, so only the functions that need it do that.
"""
