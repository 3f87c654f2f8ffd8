"""Autocast, forward-mode AD and offloading."""
