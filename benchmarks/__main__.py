"""python -m benchmarks NAME [ARGUMENTS], from the project's root. Each NAME has its own --help."""

import sys
from importlib import import_module

# Each is imported only when it is asked for, since they need different libraries.
BENCHMARKS = {
    "paging": ("benchmarks.accuracy.paging", "faults and quiet nights that page, beside baselines"),
    "series": ("benchmarks.accuracy.series", "the default forest on public time series, beside baselines"),
    "delays": ("benchmarks.accuracy.delays", "how soon small lasting faults are found"),
    "tables": ("benchmarks.accuracy.tables", "ranking and false alarms where each row stands alone"),
    "kinds": ("benchmarks.accuracy.kinds", "the less usual forests, on tables and on curves"),
    "labels": ("benchmarks.accuracy.labels", "what steering by labels gains, and what it costs"),
    "streaming": ("benchmarks.accuracy.streaming", "the streaming forest, beside one that is fitted once"),
    "speed": ("benchmarks.speed.sections", "scoring and fitting beside the fastest peer, on CPU or GPU"),
    "jobs": ("benchmarks.speed.jobs", "fleets, daily files, nights and frames, against one plain file"),
    "files": ("benchmarks.speed.files", "whole jobs: start-up, time and memory"),
    "cluster": ("benchmarks.speed.cluster", "one Dask worker against several"),
    "gpu-report": ("benchmarks.gpu.report", "test and time a GPU, as scripts/gpu_report.sh does"),
}


def main() -> object:
    name, *arguments = sys.argv[1:] or ["--help"]
    if name not in BENCHMARKS:
        print(__doc__, *(f"  {each:12}{about}" for each, (_, about) in BENCHMARKS.items()), sep="\n")
        return 0 if name in ("-h", "--help") else f"there is no benchmark {name}"
    sys.argv = [f"python -m benchmarks {name}", *arguments]
    return import_module(BENCHMARKS[name][0]).main()


if __name__ == "__main__":
    sys.exit(main())
