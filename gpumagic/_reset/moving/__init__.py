"""Moves CuPy's arrays through host RAM: to restart the context, or to compact the pool."""
