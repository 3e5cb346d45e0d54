"""Checkpoints: a tree of tensors in a folder, to which each process writes its own shards."""
