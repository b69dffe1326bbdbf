"""Every private name of Lightning's that this adapter relies on. Each has a contract test."""
