"""The one diagnosis, from facts to a cause and remedies: for an out-of-memory error, a peak, a budget and a fit."""
