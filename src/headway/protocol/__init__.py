"""The messages between the front and a worker, and their payloads. Nothing here imports torch."""
