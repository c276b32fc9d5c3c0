"""Train a recipe: `accelerate launch train.py [RECIPE] [flags]`. See `--help`."""

import sys

from trainer.cli import main

if __name__ == "__main__":
    main(["train", *sys.argv[1:]])
