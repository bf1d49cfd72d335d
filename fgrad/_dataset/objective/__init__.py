"""What training minimised, and each example's share of its gradient: what the loss loses without it.

N training examples, M batches, B examples in a batch, Q queries, J divisors.
"""
