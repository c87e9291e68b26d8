"""The ways in which a snapshot's bytes leave the hosts."""
