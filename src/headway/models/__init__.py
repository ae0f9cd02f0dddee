"""Model architectures, and the runners that execute their batches."""
