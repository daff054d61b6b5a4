"""What the passes work on: the graph of tensors, and the schedule of kernels with their loop bodies."""
