"""The back ends, which turn a graph into a program. None imports another."""
