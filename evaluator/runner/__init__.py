"""The side that runs a candidate, or the baselines. The judge trusts nothing that it says."""
