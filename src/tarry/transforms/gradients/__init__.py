"""Reverse-mode differentiation of the recorded graph.

`api` runs a function with a tape open, and `backward` walks the tape in reverse. The table in
`rules` has each step's derivative, which is recorded as ordinary nodes and so has one of its own.
"""
