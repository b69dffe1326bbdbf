"""What collectives do to tensors on one rank. Nothing here talks to another."""
