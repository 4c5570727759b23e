"""The built-in containers. They know the protocol, and nothing of trees, chunks or runners."""
