"""Splitting a loss into the model, up to its outputs, and the head that follows them.

`search` tries each location of the outputs in turn, and `validation` checks it on all the data. `detaching`
takes them out of the graph while the loss runs. `head` gives the square `roots` of its Hessian.
"""
