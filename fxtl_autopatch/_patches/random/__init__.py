"""Patches for random numbers."""
