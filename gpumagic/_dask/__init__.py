"""Asks the workers of a Dask cluster. `worker` runs on them, and all else runs beside the client."""
