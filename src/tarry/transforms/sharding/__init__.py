"""One program on many devices: placing tensors on a mesh, and writing code for one shard."""
