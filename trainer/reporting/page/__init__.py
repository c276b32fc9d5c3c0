"""The page that shows a run. It is made from the run's files alone, without torch."""
