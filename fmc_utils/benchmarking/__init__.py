"""The `fmc bench` commands, which measure accuracy, speed and memory."""
