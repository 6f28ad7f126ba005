"""Gives GPU memory back while a Jupyter kernel is idle."""
