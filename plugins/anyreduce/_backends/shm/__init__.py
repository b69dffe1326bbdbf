"""Backend "shm": data through a small shared ring, signals over sockets. One host only."""
