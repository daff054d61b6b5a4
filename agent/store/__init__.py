"""Solutions and runs, as plain files."""
