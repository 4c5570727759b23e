"""The ways to run one chunk."""
