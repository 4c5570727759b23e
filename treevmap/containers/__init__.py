"""The built-in containers. They know only the protocol."""
