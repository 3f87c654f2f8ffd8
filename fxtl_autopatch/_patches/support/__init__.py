"""Patches that cure nothing by themselves, but without which the others would do harm."""
