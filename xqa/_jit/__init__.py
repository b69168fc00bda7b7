"""Compiling kernels ahead of their first call, and finding NVRTC."""
