"""Going back to a step of a run, and finding the samples and the layer that are to blame for it."""
