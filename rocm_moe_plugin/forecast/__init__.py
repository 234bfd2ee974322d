"""What a server would run for a model, worked out from its config with no engine."""
