"""Seeds, dropout masks and the generators."""
