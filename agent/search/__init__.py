"""The loop: propose, evaluate, feed back, keep the best."""
