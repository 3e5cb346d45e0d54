"""Tarry measured beside its peers. `python -m benchmarks --help` lists the parts."""
