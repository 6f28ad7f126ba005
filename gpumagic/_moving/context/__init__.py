"""Replaces the CUDA context, with CuPy's arrays kept in host RAM meanwhile."""
