"""The executors of `mode="auto"` and `mode="strict"`, and the watcher of auto mode's runs."""
