"""Errors and warnings that say what has gone wrong."""
