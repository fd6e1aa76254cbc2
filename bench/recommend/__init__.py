"""`FFMRecommender` beside implicit's ALS and LightFM's WARP. See bench/README.md."""
