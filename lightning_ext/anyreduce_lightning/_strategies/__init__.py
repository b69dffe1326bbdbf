"""Mixins that come before a strategy of any of Lightning's packages, and so import none."""
