"""Joins the outputs of chunks."""
