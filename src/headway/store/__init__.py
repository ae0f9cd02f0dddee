"""State that outlasts a request: tenants and their keys, limits, usage and batch jobs."""
