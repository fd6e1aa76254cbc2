"""Record libffm's validation losses on ctr-39 at Criteo's size. The argument is its ffm-train.

This needs no GPU, but an hour and 45 GB in the temporary folder, so it runs apart from the
other stages. The rows are the same on every machine, and so the losses can be compared.
"""

import json
import re
import shutil
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

from bench.workloads import CRITEO_ROWS, WORKLOADS
from ffm_gpu import write_libffm

RECORD = Path(__file__).parents[1] / "results" / "libffm-criteo-size.json"
N_VALID_ROWS = 1_000_000

_ROWS_PER_PART = 1_000_000
_FLAGS = ("--auto-stop", "-t", "15", "-p", "valid.ffm", "train.ffm")


def record(program: Path) -> None:
    workload, losses = WORKLOADS["ctr-39"], []
    with TemporaryDirectory() as name:
        folder = Path(name)
        write_libffm(workload.split(1, n_valid_rows=N_VALID_ROWS)[1], folder / "valid.ffm")
        with (folder / "train.ffm").open("wb") as whole:
            for start in range(0, CRITEO_ROWS, _ROWS_PER_PART):
                part = workload.log.take(min(_ROWS_PER_PART, CRITEO_ROWS - start), start=start)
                write_libffm(part, folder / "part.ffm")
                with (folder / "part.ffm").open("rb") as file:
                    shutil.copyfileobj(file, whole)
        command = [program.resolve(), *_FLAGS]
        with subprocess.Popen(command, cwd=folder, stdout=subprocess.PIPE, text=True) as libffm:
            for line in libffm.stdout:
                print(line, end="", flush=True)
                losses += map(float, re.findall(r"^ *\d+ +[\d.]+ +([\d.]+)", line))
    result = {"command": " ".join(["ffm-train", *_FLAGS]), "validation_losses": losses}
    RECORD.write_text(json.dumps(result, indent=1) + "\n")


if __name__ == "__main__":
    record(Path(sys.argv[1]))
