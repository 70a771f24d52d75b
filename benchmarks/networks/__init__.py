"""Whole networks, each beside the strongest peer on its device."""
