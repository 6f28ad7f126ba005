"""Keeps arrays in host RAM, where the GPU can still use them, and brings them back."""
