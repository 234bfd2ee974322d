"""The K loops: one for each way in which a tile of a weight is read."""
