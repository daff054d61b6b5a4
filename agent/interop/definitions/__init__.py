"""Turns a definition of flashinfer-bench or SOL-ExecBench, with its workloads, into a problem."""
