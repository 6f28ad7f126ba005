"""A small program that looks after a parked process from outside."""
