"""The computation: updates, evaluation, optimizers and the models' state."""
