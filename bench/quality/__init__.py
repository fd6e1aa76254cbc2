"""Test log loss at the default settings, beside libffm, LightGBM and CatBoost."""
