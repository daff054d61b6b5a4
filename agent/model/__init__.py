"""`optimize`: finds the costly parts of a user's model, searches on each, and keeps what speeds up the whole."""
