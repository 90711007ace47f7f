#!/usr/bin/env bash
# Makes the runs behind results/c51_bsuite.csv. docs/sweeps.md has the options.
set -euo pipefail
cd "$(dirname "$0")/.."

ensemble="--agent dqn --ensemble-size 10 --prior-scale 5 --no-adaptive-support --start-e 0 --end-e 0"
ensemble+=" --frame-stack 1 --n-step 1 --train-frequency 2 --target-network-frequency 8"
novelty="--novelty-bonus 10 --v-max 3 --n-atoms 31 --adaptive-support --target-network-frequency 16 --slow-down-every 0"

runs() {
    echo "sweep --env-id bsuite"
    echo "catch"
    echo "ensemble-small --env-id deep_sea/0-5 --total-timesteps 3e4 $ensemble"
    echo "ensemble-30 --env-id deep_sea/10 --total-timesteps 7.5e4 $ensemble"
    for experiment in deep_sea deep_sea_stochastic; do
        echo "novelty-$experiment --env-id $experiment --total-timesteps 1.5e5 $novelty"
    done
    echo "lander-1 --env-id LunarLander-v3" # pip install box2d
    for seed in 1 2 3; do
        echo "cartpole-$seed --seed $seed --env-id CartPole-v1"
        echo "acrobot-$seed --seed $seed --env-id Acrobot-v1"
        for layers in -2 -2L; do
            echo "breakout$layers-$seed --seed $seed --env-id MinAtar/Breakout-v0 --spectral-norm $layers"
        done
    done
}

runs | python -m solorl_tools.sweep c51_bsuite.py --then "python benchmarks/collect.py c51_bsuite {} --out {}" \
    --then "test ! -d {}/sweep || python benchmarks/bsuite_report.py {}/sweep --plot {}/bsuite_radar.png" "$@"
