"""What the loop's feedback is worth: three turns of it, beside the best of three first replies."""
