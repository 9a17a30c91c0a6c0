"""What a handle's methods do, all through a `Starter`."""
