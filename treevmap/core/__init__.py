"""Flat types and errors, the state of a running call, and what treevmap installs in torch."""
