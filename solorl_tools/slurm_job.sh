#!/usr/bin/env bash
# One task of the job array that `solorl-sweep --slurm` submits. The arguments are pairs: a run directory, and its command.
#SBATCH --requeue
#SBATCH --signal=B:USR1@120
#SBATCH --open-mode=append
set -u
shift $((2 * SLURM_ARRAY_TASK_ID))
run_dir=$1 command=$2
exec >>"$run_dir.log" 2>&1
echo "job $SLURM_JOB_ID on $HOSTNAME, restart ${SLURM_RESTART_COUNT:-0}"
checkpoint_time() { date -r "$run_dir/checkpoint.pt" +%s.%N 2>/dev/null; }
saved_before=$(checkpoint_time)

# In the background, or the traps would run only after it had ended.
bash -c "exec $command" &
run=$!
out_of_time=false
trap 'out_of_time=true; kill -USR1 $run' USR1
trap 'kill -TERM $run' TERM # after a pre-emption Slurm requeues the job itself, and after scancel nothing should

# A trap ends a wait early, so wait until the run is gone, and then once more for its status.
while kill -0 $run 2>/dev/null; do wait $run; done
wait $run
status=$?

if ((status == 0)); then
    mkdir -p "$run_dir" # an evaluation makes none
    echo "$command" >"$run_dir/finished" || exit
elif $out_of_time && [[ $(checkpoint_time) == "$saved_before" ]]; then
    echo "error: the time limit came before the run had saved anything: raise --time"
elif $out_of_time && ((status > 128)); then
    scontrol requeue "${SLURM_ARRAY_JOB_ID}_$SLURM_ARRAY_TASK_ID"
fi
exit $status
