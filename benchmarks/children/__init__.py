"""What runs in the fresh process of one measurement."""
