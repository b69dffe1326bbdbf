"""Makes one of our backends a backend of torch.distributed. Import it only where that exists."""
