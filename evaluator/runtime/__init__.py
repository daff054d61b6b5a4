"""What the judge and the contenders share. Everything here imports torch, so it runs only in workers."""
