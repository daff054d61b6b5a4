"""Whatever writes candidates: a model behind an endpoint, any command, or the fuser."""
