"""The parts of a step: the update, the loss, optimizers, rates, skipping and meters."""
