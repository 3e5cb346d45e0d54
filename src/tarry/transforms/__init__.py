"""Functions of functions: `compile`."""
