"""The worker, which connects the scheduler to the model runners."""
