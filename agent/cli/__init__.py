"""The command line. Slow imports stay inside the commands that need them, so that it answers at once."""

import os

# Typer uses pydantic, whose search for plugins reads every installed package's metadata.
os.environ.setdefault("PYDANTIC_DISABLE_PLUGINS", "1")
