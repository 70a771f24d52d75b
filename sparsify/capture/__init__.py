"""Turns a copy of the model into graphs, leaving as Python whatever a graph cannot express."""
