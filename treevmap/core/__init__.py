"""The flat types that every other layer speaks in."""
