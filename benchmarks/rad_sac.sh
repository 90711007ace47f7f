#!/usr/bin/env bash
# Makes the runs behind results/rad_sac.csv, two at a time. Running it again resumes them.
set -euo pipefail
cd "$(dirname "$0")/.."

runs() {
    for seed in 3 4 5; do
        echo "cartpole-$seed --seed $seed --domain-name cartpole"
    done
    for seed in 3 4; do
        echo "no_aug-$seed --seed $seed --domain-name cartpole --data-augs no_aug"
        echo "state-$seed --seed $seed --domain-name cartpole --encoder-type state --total-timesteps 1e5"
    done
    for seed in 5 6; do
        echo "cup-$seed --seed $seed --domain-name ball_in_cup --total-timesteps 1e5"
        echo "finger-$seed --seed $seed --domain-name finger --total-timesteps 5e4 --eval-every 1e4"
    done
}

runs | sed 's|^|runs/benchmark/|' | xargs -P 2 -L 1 python rad_sac.py --run-dir
python benchmarks/collect.py rad_sac runs/benchmark
