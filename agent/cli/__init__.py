"""The command line. Slow imports stay inside the commands that need them, so that it answers at once."""
