"""Executors: the ways in which one chunk can run."""
