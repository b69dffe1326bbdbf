"""Backend "shm": data through a small shared buffer, signals over sockets. One host only."""
