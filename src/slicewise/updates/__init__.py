"""Updates in chunks, with optimizer state that waits off the device."""
