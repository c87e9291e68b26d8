"""The emulator's server side. Only the serving process imports it."""
