"""Loading a real server."""
