"""The command-line tools: `embed`, `bench`, `simulate` and `advise`."""
