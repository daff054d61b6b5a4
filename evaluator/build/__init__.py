"""The build cache, and fast builds of `load_inline` extensions."""
