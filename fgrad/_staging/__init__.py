"""Recording a function as a graph of torch operations, to compile it or to replay it."""
