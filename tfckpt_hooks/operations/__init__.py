"""What can be done to a run from outside its job. Each returns records, and prints nothing."""
