"""A GPU for machines that have none: generated kernels run on the CPU, beneath a fake driver."""
