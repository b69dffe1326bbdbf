"""What the core relies on in torch beyond its public API. `table` lists all of it."""
