"""Public functions that are built on the core, which does not know them."""
