"""What every layer uses: errors, seeds, progress, collectives, launching and settings."""
