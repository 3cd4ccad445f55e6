"""Reading rows a tile at a time, and working a batch a slab at a time."""
