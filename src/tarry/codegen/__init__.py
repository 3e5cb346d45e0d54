"""What each primitive does to one element, written once for every code generator."""
