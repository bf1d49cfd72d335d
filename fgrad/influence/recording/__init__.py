"""Recording a user's own training run, and going back through it."""
