"""The graph, its parameters, and the plan that runs it."""
