"""Collectives that run in the background: their queue, thread, streams and timing."""
