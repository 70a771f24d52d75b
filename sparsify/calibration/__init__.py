"""Measures the candidates, chooses among them, and checks the result."""
