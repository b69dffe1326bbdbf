"""Starts ranks as child processes, and ends them together."""
