"""Public functions built on top of vmap. The lower layers do not depend on them."""
