"""Keeps a parked kernel usable, and brings it back for the next cell."""
