"""Linear algebra on gradients that are kept as factors. Nothing here runs a user's code."""
