"""Reading the data that `--data` names into labelled splits."""
