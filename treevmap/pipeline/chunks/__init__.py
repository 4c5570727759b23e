"""Which rows run together, and how they are cut from the inputs."""
