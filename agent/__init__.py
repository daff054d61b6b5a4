"""The application: command line, search loop, proposers, fuser and store."""
