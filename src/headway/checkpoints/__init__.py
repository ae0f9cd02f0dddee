"""Finding a checkpoint and reading what it says about itself. No torch: the front uses this too."""
