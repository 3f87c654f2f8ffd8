"""Where per-thread values live. Knows nothing of torch."""
