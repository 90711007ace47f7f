#!/usr/bin/env bash
# Makes the runs behind results/rad_sac.csv. docs/sweeps.md has the options.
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

runs | python -m solorl_tools.sweep rad_sac.py --then "python benchmarks/collect.py rad_sac {} --out {}" "$@"
