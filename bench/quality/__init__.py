"""Test log loss at the default settings, on later rows and on random ones, beside the peers."""
