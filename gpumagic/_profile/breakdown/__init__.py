"""`--peak`: replays a cell's allocations, to say what was alive at its highest moment."""
