"""Splits a batch into chunks, and collects what the chunks return."""
