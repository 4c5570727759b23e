"""The container protocol, flattening, and a file for each library's types."""
