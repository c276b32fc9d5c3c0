"""A module for each subcommand, whose `main` takes its arguments."""
