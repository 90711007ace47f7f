"""Fill a paper-size replay three times over, and print the process's growth and the time that saving takes."""

import tempfile
import time
from pathlib import Path

import psutil
import torch

from common.replay import Replay

CAPACITY, ROWS_PER_SAVE = 100_000, 5_000


def main() -> None:
    frame, process = dict(image=torch.randint(256, (3, 100, 100), dtype=torch.uint8)), psutil.Process()
    baseline, slowest_save = process.memory_info().rss, 0.0
    replay = Replay(CAPACITY, frame, 6, stack=3)
    with tempfile.TemporaryDirectory() as name:
        for row in range(1, 3 * CAPACITY + 1):
            if row % 250 == 1:
                replay.start_episode(frame)
            else:
                replay.add(torch.zeros(6), 0.0, frame, terminated=False)
            if row % ROWS_PER_SAVE == 0:
                start = time.monotonic()
                replay.save(Path(name))
                replay.prune(Path(name))
                slowest_save = max(slowest_save, time.monotonic() - start)
            if row % CAPACITY == 0:
                memory, disk = process.memory_info().rss - baseline, sum(p.stat().st_size for p in Path(name).iterdir())
                print(f"{row:,} frames: {memory / 1e9:.2f} GB of memory, {disk / 1e9:.2f} GB on disk")
    print(f"slowest save of {ROWS_PER_SAVE:,} new frames: {slowest_save:.1f} s")


if __name__ == "__main__":
    main()
