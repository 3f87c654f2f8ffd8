"""Patches that fix nothing, but say what has gone wrong."""
