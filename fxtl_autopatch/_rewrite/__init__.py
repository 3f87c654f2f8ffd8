"""Finds the source of a function, edits it and swaps its code. Knows nothing of torch."""
