"""torch.load."""
