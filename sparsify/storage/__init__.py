"""The saved file. docs/format.md describes it."""
