"""Runs in the process that holds the Algorithm: the user's script, or a Tune trial's actor."""
