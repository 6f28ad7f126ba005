"""Spilling: allocating in host RAM when the GPU is full."""
