"""Train dreamer.py briefly on stored frames, and print its peak memory beside the size of the data."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

import torch

from solorl_tasks.episodes import Rows, write_episode

ROWS, SIZE, ACTIONS = 501, 64, 6


def peak_bytes(data_dir: Path) -> int:
    flags = f"--preset debug --image-size {SIZE} --total-timesteps 500"
    command = [sys.executable, "-m", "dreamer", *flags.split(), "--data-dir", str(data_dir), "--work-dir", "runs"]
    process = subprocess.Popen(command, cwd=data_dir.parent, stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit("error: dreamer.py failed")
    return usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def main(episodes: int = 400) -> None:
    row, frames = torch.arange(ROWS), torch.full((ROWS, 3, SIZE, SIZE), 128, dtype=torch.uint8)
    rows = Rows(dict(image=frames), torch.rand(ROWS, ACTIONS), torch.rand(ROWS), is_first=row == 0, is_terminal=row < 0)
    with tempfile.TemporaryDirectory() as name:
        data_dir = Path(name, "data")
        write_episode(data_dir / "0.npz", rows, about={})
        baseline = peak_bytes(data_dir)
        for number in range(1, episodes):
            os.link(data_dir / "0.npz", data_dir / f"{number}.npz")
        peak = peak_bytes(data_dir)
    held = (episodes - 1) * sum(column.nbytes for column in (frames, *rows[1:]))
    print(f"peak with one episode: {baseline / 1e9:.2f} GB")
    print(f"{held / 1e9:.2f} GB more data: {(peak - baseline) / 1e9:.2f} GB more, {(peak - baseline) / held:.2f} times")


if __name__ == "__main__":
    main()
