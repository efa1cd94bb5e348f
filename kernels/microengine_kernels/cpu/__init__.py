"""The Python side of the C++ kernels."""
