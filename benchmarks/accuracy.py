"""The accuracy of the finetune recipe on a few images, and of a pretrained model from files and from packs.

python benchmarks/accuracy.py --photos FOLDER --cifar FOLDER

--photos holds ImageNet images in synset folders. --cifar holds CIFAR-10 as train/ and test/ class folders.
"""

import argparse
import contextlib
import io
import json
import os
import sys
import tempfile
from pathlib import Path

from trainer import cli


def link_part(split, folder, part):
    """Link that slice of each class's images into the folder."""
    for source in Path(split).iterdir():
        Path(folder, source.name).mkdir(parents=True)
        for file in sorted(source.iterdir())[part]:
            Path(folder, source.name, file.name).symlink_to(file)


def run(*arguments):
    with contextlib.redirect_stdout(sys.stderr):
        cli.main(list(arguments))


def show(title, model, data):
    with contextlib.redirect_stdout(io.StringIO()) as output:
        cli.main(["eval", model, "--data", data, "--json"])
    print("| {} | {top1:.1f} | {top5:.1f} | {loss:.3f} |".format(title, **json.loads(output.getvalue())), flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--photos", type=os.path.abspath, required=True)
    parser.add_argument("--cifar", type=os.path.abspath, required=True)
    args = parser.parse_args()
    print("| | Top-1 | Top-5 | Loss |\n|---|---|---|---|")
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
        show("The files", "resnet18.a1_in1k", args.photos)
        for kind in "raw", "jpeg":
            run("pack", args.photos, kind, "--format", kind)
            show(f"A {kind} pack", "resnet18.a1_in1k", kind)

        # The recipe's learning rates were chosen on these validation images, so it is scored on others.
        link_part(f"{args.cifar}/train", "few/train", slice(40))
        link_part(f"{args.cifar}/test", "few/val", slice(20))
        link_part(f"{args.cifar}/test", "unseen", slice(20, 120))
        run("train", "finetune", "--data", "few", "--output", "run")
        show("finetune", "run", "unseen")


if __name__ == "__main__":
    main()
