"""Readers of data set files and in-memory graphs."""
