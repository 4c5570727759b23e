"""The stages of a call: bind the arguments, cut chunks, execute each, collect the outputs."""
