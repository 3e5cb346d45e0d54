"""Evaluation, the caches and explanations."""
