"""The graph of primitives that tensor code records."""
