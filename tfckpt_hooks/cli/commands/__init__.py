"""Each command parses its flags, calls a `Run`, and renders what that returns."""
