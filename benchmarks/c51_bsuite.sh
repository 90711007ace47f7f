#!/usr/bin/env bash
# Makes the runs behind results/c51_bsuite.csv and results/c51_sweep.csv. docs/sweeps.md has the options.
set -euo pipefail
cd "$(dirname "$0")/.."

ensemble="--agent dqn --ensemble-size 10 --prior-scale 5 --no-adaptive-support --start-e 0 --end-e 0"
ensemble+=" --frame-stack 1 --n-step 1 --train-frequency 2 --target-network-frequency 8 --stop-when-solved"

runs() {
    for experiment in {bandit,cartpole,catch,mountain_car}{,_noise,_scale} cartpole_swingup deep_sea{,_stochastic} \
        discounting_chain memory_{len,size} umbrella_{distract,length}; do
        echo "stack-sweep-$experiment extras/c51_sweep.py --env-id $experiment --stop-when-solved"
        echo "stack-again-$experiment extras/c51_sweep.py --env-id $experiment --stop-when-solved --seed 2"
    done
    echo "stack-catch extras/c51_sweep.py --env-id catch/0"
    echo "stack-ensemble-small extras/c51_sweep.py --env-id deep_sea/0-5 $ensemble"
    for size in 30 40 50; do
        echo "stack-ensemble-$size extras/c51_sweep.py --env-id deep_sea/$((size / 2 - 5)) $ensemble"
    done
    echo "plain-lander-1 --env-id LunarLander-v3" # pip install box2d
    for seed in 1 2; do
        for game in Asterix Breakout Freeway Seaquest SpaceInvaders; do
            echo "plain-$game-$seed --seed $seed --env-id MinAtar/$game-v0 --total-timesteps 1e6"
        done
    done
    for seed in 1 2 3; do
        echo "plain-catch-$seed --seed $seed"
        echo "plain-cartpole-$seed --seed $seed --env-id CartPole-v1"
        echo "plain-acrobot-$seed --seed $seed --env-id Acrobot-v1"
        for game in Asterix Seaquest; do
            minatar="--seed $seed --env-id MinAtar/$game-v0 --total-timesteps 1e6"
            echo "plain-$game-norm-$seed $minatar --spectral-norm -2"
            [ $seed -lt 3 ] || echo "plain-$game-$seed $minatar"
        done
    done
}

# Given a script and the prefix of its runs, of which --only may have left none.
collect() {
    echo "set -- {}/$2-*/; test ! -d \"\$1\" || python benchmarks/collect.py $1 \"\$@\" --out \"\$1/..\""
}
radar="python -m solorl_tools.bsuite_report {}/stack-sweep-*/ --plot {}/bsuite_radar.png"

runs | python -m solorl_tools.sweep c51_bsuite.py --then "$(collect c51_bsuite plain)" \
    --then "$(collect c51_sweep stack)" --then "test ! -d {}/stack-sweep-catch || $radar" "$@"
