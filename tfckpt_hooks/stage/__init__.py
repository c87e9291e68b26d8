"""The folder on local disk where checkpoints wait for their commit."""
