"""Elementary functions of float32 and float64, made of nothing but a builder's operations.

Each states its greatest error in units in the last place (ULP) of the true result. The figure
holds over the whole range, with and without fused multiply-add, and the tests read it from the
docstring. Every lane takes the same instructions, so a result never depends on its neighbours.
"""
