"""torch.compile: its caches, guards and first runs."""
