"""What a function does besides returning: writes and random draws."""
