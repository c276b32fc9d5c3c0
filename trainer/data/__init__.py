"""Finding samples, decoding and augmenting them, and dealing them out as batches."""
