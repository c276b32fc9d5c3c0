"""From what `--data` names to labelled splits."""
