"""torch.export, and the other ways to take a model out of Python."""
