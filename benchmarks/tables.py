"""The time and peak memory of reading a large table of labels. Linux only.

python benchmarks/tables.py FOLDER

FOLDER is filled with 500,000 hard links to a small JPEG and a table of their labels, unless it exists.
"""

import argparse
import json
import os
import resource
import tempfile
import time
from pathlib import Path

import psutil
from PIL import Image

from trainer.tasks.vision.settings import DataSettings
from trainer.tasks.vision.sources.find import training_splits

LINKS = 50_000  # ext4 allows a file 65,000


def generate(root, rows, classes=1000):
    (root / "images").mkdir(parents=True)
    with (root / "labels.csv").open("w") as table:
        table.write("file,label,split,notes\n")
        for row in range(rows):
            name = f"images/photo_{row * 7919 % rows:010d}.jpg"
            if row % LINKS == 0:
                original = root / name
                Image.new("RGB", (8, 8)).save(original)
            else:
                os.link(original, root / name)
            split = "val" if row // classes % 10 == 9 else "train"
            table.write(f"{name},class {row % classes},{split},taken on day {row % 365}\n")
    time.sleep(2)  # A folder that has only just changed is not indexed.


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--rows", type=int, default=500_000)
    args = parser.parse_args()
    if not args.folder.exists():
        generate(args.folder, args.rows)
    with tempfile.TemporaryDirectory() as cache:
        os.environ["XDG_CACHE_HOME"] = cache
        imports = psutil.Process().memory_info().rss
        began = time.process_time()
        splits = training_splits(DataSettings(data=str(args.folder)))
        splits.train.fingerprint()
        seconds = time.process_time() - began
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    figures = {"rows": sum(map(len, splits.named().values())), "CPU seconds": round(seconds, 1)}
    print(
        json.dumps(figures | {"peak MB over the imports": round((peak - imports) / 1e6), "peak MB": round(peak / 1e6)})
    )


if __name__ == "__main__":
    main()
