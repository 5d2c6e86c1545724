"""Runs the benchmarks one after another. Usage: python -m tests.benchmarks [NAME...]"""

import subprocess
import sys

BENCHMARKS = (
    "pipeline",
    "interfaces",
    "parsers",
    "parsers_peers",
    "subscribers",
    "batch",
    "audit",
    "pauses",
    "generation",
)

failed = []
for name in sys.argv[1:] or BENCHMARKS:
    print(f"\n## {name}", flush=True)
    if subprocess.run([sys.executable, "-m", f"tests.benchmarks.{name}"], check=False).returncode:
        failed.append(name)
sys.exit(f"failed: {', '.join(failed)}" if failed else 0)
