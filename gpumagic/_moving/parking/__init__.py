"""Takes the whole process off the GPU and back, through the driver's checkpoint."""
