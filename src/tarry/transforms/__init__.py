"""Functions of functions: `compile`, and the files that its results and their data go in."""
