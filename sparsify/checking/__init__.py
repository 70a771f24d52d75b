"""A compiled model against its source, on the user's own inputs."""
