#!/usr/bin/env bash
# Makes the runs behind results/c51_bsuite.csv, two at a time. Running it again resumes them.
set -euo pipefail
cd "$(dirname "$0")/.."

ensemble="--agent dqn --ensemble-size 10 --prior-scale 5 --no-adaptive-support --start-e 0 --end-e 0"
ensemble+=" --frame-stack 1 --n-step 1 --train-frequency 2 --target-network-frequency 8"

runs() {
    echo "sweep --env-id bsuite"
    echo "catch"
    echo "ensemble-small --env-id deep_sea/0-5 --total-timesteps 3e4 $ensemble"
    echo "ensemble-30 --env-id deep_sea/10 --total-timesteps 7.5e4 $ensemble"
    for seed in 1 2 3; do
        echo "cartpole-$seed --seed $seed --env-id CartPole-v1"
        for layers in -2 -2L; do
            echo "breakout$layers-$seed --seed $seed --env-id MinAtar/Breakout-v0 --spectral-norm $layers"
        done
    done
}

runs | sed 's|^|runs/c51_bsuite/|' | xargs -P 2 -L 1 python c51_bsuite.py --run-dir
python benchmarks/collect.py c51_bsuite runs/c51_bsuite
python benchmarks/bsuite_report.py runs/c51_bsuite/sweep --plot benchmarks/results/bsuite_radar.png
