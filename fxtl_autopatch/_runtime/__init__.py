"""Catches imports, applies the patches, and tells the outcome."""
