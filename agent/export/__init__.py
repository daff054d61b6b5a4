"""Puts verified kernels into a user's model, in this process or through one file that needs no fusewright."""
