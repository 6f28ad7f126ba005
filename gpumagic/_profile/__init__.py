"""What a stretch of code cost: a snapshot before, the peaks during, and a snapshot after."""
