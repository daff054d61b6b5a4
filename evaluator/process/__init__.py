"""Worker processes: starting, confining, talking to and ending them."""
