"""Loading weights and building models."""
