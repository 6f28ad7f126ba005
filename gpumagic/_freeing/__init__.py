"""Decides what is safe to drop or free. Resetting and moving both start here."""
