"""Options that a `with` block or an assignment changes."""
