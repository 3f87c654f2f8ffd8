"""Patches to other people's libraries. The part for each library stands aside by itself."""
