"""Time medlib beside plain code: `python -m benchmarks [PART ...]`. It prints a Markdown table."""

import argparse
import importlib
import os
import tempfile
from pathlib import Path

PARTS = "sweeps", "methods", "reports", "data", "scale"

if __name__ == "__main__":
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"from {', '.join(PARTS)}; by default all")
    os.environ["TQDM_DISABLE"] = "1"
    print("| | medlib, s | Plain, s | Lead | |\n|---|---|---|---|---|")
    for part in parser.parse_args().parts or PARTS:
        with tempfile.TemporaryDirectory() as scratch:
            importlib.import_module(f"benchmarks.{part}").run(Path(scratch))
