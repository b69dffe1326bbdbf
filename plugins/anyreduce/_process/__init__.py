"""Starts, supervises and ends child processes. It imports no torch."""
