"""The sockets between ranks, and the monitor that detects a lost rank over them."""
