"""Options, stances, kernel choices and the default dtype."""
