"""All that moves data between the GPU and host RAM: offloading, compacting, restarting the context, and parking."""
