"""From a graph to kernels: fusion, the loop planner and the memory plan."""
