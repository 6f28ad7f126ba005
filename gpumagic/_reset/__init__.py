"""Gives memory back. Whatever could corrupt or crash something is skipped or refused beforehand."""
