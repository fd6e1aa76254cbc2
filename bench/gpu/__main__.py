"""Check and time ffm_gpu on this machine's GPU, in under eight minutes and with no network.

Each stage runs in a process of its own, so one that fails or hangs stops no other. The peers'
programs are looked for on PATH.
"""

import argparse
import json
import os
import pkgutil
import signal
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

from ffm_gpu.backends.cuda.kernels import hash_sources

STAGES = {  # The function that measures, and its limit in seconds.
    "criteo": ("headline:measure_criteo", 90),
    "tests": ("checks:run_tests", 180),
    "streaming": ("streaming:measure", 60),
    "sanitizer": ("checks:sanitize", 90),
    "ceilings": ("ceilings:measure", 30),
    "sweep": ("sweep:measure", 90),
    "profile": ("checks:profile", 60),
    "workloads": ("headline:measure_workloads", 90),
    "small_data": ("headline:measure_small_data", 60),
    "peers": ("peers:measure", 220),
}
_TOTAL_SECONDS = 470
_HEADLINE = ("train_rows_per_s", "predict_rows_per_s", "validation_loss")
_ROOT = Path(__file__).parents[2]


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m bench.gpu", description=__doc__)
    add = parser.add_argument
    add("--stages", nargs="+", choices=STAGES, default=list(STAGES), help="default: all")
    add("--rehearse", action="store_true", help="run on the emulator; the figures mean nothing")
    add("--out", type=Path, help="default: bench/results/gpu.json; if rehearsing, in build/")
    add("--worker", choices=STAGES, help=argparse.SUPPRESS)
    options = parser.parse_args(arguments)
    if options.worker:
        print(json.dumps(pkgutil.resolve_name(f"bench.gpu.{STAGES[options.worker][0]}")()))
        return 0

    out = options.out or _ROOT / ("build" if options.rehearse else "bench/results") / "gpu.json"
    out.parent.mkdir(parents=True, exist_ok=True)
    record = {"device": _name_device(options.rehearse), "kernels_sha256": hash_sources()}
    if out.exists() and record.items() <= (earlier := json.loads(out.read_text())).items():
        record = (
            earlier  # Stages that are not run again still hold, for this card and these kernels.
        )
    deadline = time.monotonic() + _TOTAL_SECONDS
    for name in options.stages:
        start = time.monotonic()
        record[name] = _run_stage(name, min(STAGES[name][1], deadline - start), options.rehearse)
        record |= {key: record[name][key] for key in _HEADLINE if key in record[name]}
        record.setdefault("stage_seconds", {})[name] = seconds = round(time.monotonic() - start)
        out.write_text(json.dumps(record, indent=1) + "\n")
        print(f"{name}: {record[name].get('problem', 'done')}, {seconds} s")
    return any("problem" in record[name] or record[name].get("failed") for name in options.stages)


def _name_device(rehearse: bool) -> str:
    if rehearse:
        return "emulator"
    query = ["nvidia-smi", "--query-gpu=name", "--format=csv,noheader"]
    return subprocess.check_output(query, text=True).splitlines()[0]


def _run_stage(name: str, seconds: float, rehearse: bool) -> dict[str, Any]:
    with subprocess.Popen(
        [sys.executable, "-m", "bench.gpu", "--worker", name],
        cwd=_ROOT,
        env=os.environ | {"FFM_GPU_REHEARSAL": str(int(rehearse))},
        stdout=subprocess.PIPE,
        start_new_session=True,  # so that its own children can be killed with it
    ) as worker:
        try:
            output = worker.communicate(timeout=seconds)[0]
        except subprocess.TimeoutExpired:
            return {"problem": "out of time"}
        finally:
            if worker.poll() is None:
                os.killpg(worker.pid, signal.SIGKILL)
    if worker.returncode:
        return {"problem": f"exit status {worker.returncode}"}
    return json.loads(output.splitlines()[-1])


if __name__ == "__main__":
    sys.exit(main())
