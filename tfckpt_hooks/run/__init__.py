"""A run is a `model_dir`: what it holds, who owns it, and how it is changed."""
