"""The front's side of the local workers: the pool, placement and a client for each worker."""
