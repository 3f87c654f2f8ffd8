"""Keeps the random numbers of threads apart. The patches in `_patches/random` switch it on."""
