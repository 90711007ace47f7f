#!/usr/bin/env bash
# Makes the runs behind results/dreamer.csv, two at a time. Running it again resumes them.
set -euo pipefail
cd "$(dirname "$0")/.."

runs() {
    for seed in 1 2 3; do
        echo "swingup-$seed --seed $seed --save-episodes train"
    done
    for seed in 1 2; do
        echo "walker-$seed --seed $seed --domain-name walker --task-name stand"
    done
    echo "balance-1 --task-name balance --encoder-type pixel --total-timesteps 5e4 --eval-every 1e4"
    echo "offline-3 --seed 3 --data-dir runs/dreamer/swingup-3/episodes/train"  # needs swingup-3
}

runs | sed 's|^|runs/dreamer/|' | xargs -P 2 -L 1 python dreamer.py --run-dir
python benchmarks/collect.py dreamer runs/dreamer
