"""The XLA back end: graphs interpreted into `jax.lax`, on one device or partitioned over a mesh.

No other package imports jax.
"""
