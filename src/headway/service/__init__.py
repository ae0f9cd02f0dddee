"""The front's work that no wire format decides: who is asking, for which model, in what tokens."""
