"""What every other package stands on: devices, libraries, tensors and files."""
