"""Every private name of Ray's that this adapter relies on. Each has a contract test.

Whatever is replaced here steps aside for a config that has not opted in.
"""
