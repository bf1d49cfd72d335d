"""The Python objects that a function reaches without being passed them, and whether they have changed."""
