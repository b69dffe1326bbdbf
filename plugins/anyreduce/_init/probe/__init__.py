"""Tries a backend in child processes, where a crash or a hang costs nothing."""
