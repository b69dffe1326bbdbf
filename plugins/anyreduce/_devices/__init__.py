"""Finds the devices that are present, and decides which one a rank gets."""
