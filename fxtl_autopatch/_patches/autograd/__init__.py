"""The threads of the autograd engine."""
