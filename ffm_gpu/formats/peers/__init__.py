"""The binary models of libffm and xLearn. See docs/interchange.md."""
