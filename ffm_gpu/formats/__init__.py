"""Files: libffm text and our own model file."""
