"""The way of a call: bind the arguments, cut chunks, execute each, collect the outputs."""
