"""The backends. Each implements `base.Collectives`; those that are ours, `base.Transport`."""
