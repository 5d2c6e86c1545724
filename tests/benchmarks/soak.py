"""Memory of each role under steady load. Usage: python -m tests.benchmarks.soak [MINUTES] [STREAMS]

Every 30 s all clients drop their connections mid-stream, so abandoned work is part of the load.
"""

import sys

from tests.benchmarks.pipeline import stand

ALLOWED_GROWTH = 1.1


def main(minutes=30, streams=64):
    samples = []
    with stand.broker() as kafka, stand.pipeline(kafka) as pipeline:
        for half in range(1, 2 * minutes + 1):
            pipeline.measure(streams=streams, seconds=24)
            samples.append(pipeline.memory_mb())
            if half % 4 == 0:
                memory = ", ".join(f"{name} {mb:.0f} MB" for name, mb in samples[-1].items())
                print(
                    f"{half // 2:3} min, {pipeline.generated():,.0f} tokens: {memory}", flush=True
                )
    third, is_flat = len(samples) // 3, True
    for name in samples[0]:
        middle, last = (
            max(s[name] for s in part) for part in (samples[third:-third], samples[-third:])
        )
        print(f"{name}: at most {middle:.0f} MB in the middle third, {last:.0f} MB in the last")
        is_flat &= last <= ALLOWED_GROWTH * middle
    return is_flat


if __name__ == "__main__":
    sys.exit(not main(*map(int, sys.argv[1:])))
