"""Turns a request into a Group: `api` exchanges facts, `choose` plans, and `opening` tries."""
