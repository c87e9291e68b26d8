"""From the stage to a committed step, and back after a crash. See docs/protocol.md."""
