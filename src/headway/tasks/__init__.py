"""One package for each task: its request types, and the work before and after the model."""
