"""Passes over a whole data set, batch by batch."""
