"""The back end for NVIDIA GPUs: generated CUDA C++, compiled by NVRTC."""
