"""Builds `load_inline` extensions with less of torch's headers. docs/builds.md says how."""
