"""The HTTP dialects. Each parses a request once, calls the service, and serializes."""
