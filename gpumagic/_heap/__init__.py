"""Looks at Python objects and the references between them. Nothing here knows of a GPU."""
