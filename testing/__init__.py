"""What the tests and the demo need to run real vLLM on small models. Not in the wheel."""
