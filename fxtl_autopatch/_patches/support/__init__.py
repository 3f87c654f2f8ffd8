"""What the other areas need in order to do no harm."""
