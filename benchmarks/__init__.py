"""Tarry timed beside its peers: `arrays` and `decode` are the two benchmarks."""
