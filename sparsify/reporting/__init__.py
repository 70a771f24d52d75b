"""The report's data, and one file for each format."""
