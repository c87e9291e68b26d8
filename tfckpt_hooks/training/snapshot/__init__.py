"""A still copy of the weights, from its ops in the graph until it is staged."""
