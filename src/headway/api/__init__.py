"""Wire formats. Each family of routes has its own shapes, and shares everything else."""
