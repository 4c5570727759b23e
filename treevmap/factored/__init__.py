"""Keeps a weight's gradient for each example as the product of two thin factors."""
