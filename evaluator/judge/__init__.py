"""The side that holds the reference, the seeds, the expected values and the comparison."""
