"""What several patches know of torch."""
