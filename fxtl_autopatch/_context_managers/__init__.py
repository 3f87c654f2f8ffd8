"""Turns torch's context managers into blocks, which only a thread and its helpers see."""
