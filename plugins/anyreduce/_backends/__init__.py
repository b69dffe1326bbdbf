"""The backends: `interface` has what they share, and `registry` lists them."""
