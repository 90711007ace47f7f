#!/usr/bin/env bash
# Makes the runs behind results/pearl.csv. docs/sweeps.md has the options.
set -euo pipefail
cd "$(dirname "$0")/.."

runs() {
    for seed in 1 2 3; do
        echo "point-$seed --seed $seed --export-buffers"
    done
    for seed in 1 2; do
        echo "sparse-$seed --seed $seed --env-id sparse-point-robot"
        echo "cheetah-$seed --seed $seed --env-id cheetah-dir"
        echo "cheetah-vel-$seed --seed $seed --env-id cheetah-vel"
        echo "ant-dir-$seed --seed $seed --env-id ant-dir"
        echo "ml1-reach-$seed --seed $seed --env-id ml1-reach" # needs Meta-World
        echo "ant-goal-$seed --seed $seed --env-id ant-goal"
    done
    echo "humanoid-dir --env-id humanoid-dir --total-timesteps 8e5"
    for family in {walker,hopper}-rand-params; do # seed 1 had a part in choosing their rates
        echo "$family --env-id $family --seed 2"
    done
    # The last two sources collect twice as much in an iteration, so all four get the same updates.
    for source in initial_pool posterior_only; do
        echo "$source --context-source $source --total-timesteps 2.4e5"
    done
    for source in online_{exploration,on_policy}_trajectories; do
        echo "$source --context-source $source"
    done
    offline="--data-dir @point-1/buffers --bc-weight 0.1"
    echo "offline $offline"
    echo "offline-scattered $offline --no-consecutive-context"
}

runs | python -m solorl_tools.sweep pearl.py --then "python benchmarks/collect.py pearl {} --out {}" "$@"
