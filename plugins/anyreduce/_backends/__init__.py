"""The backends: `base` is their interface, and `registry` lists them."""
