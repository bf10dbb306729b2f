#!/bin/bash
#SBATCH --job-name=commtune
#SBATCH --exclusive
#SBATCH --mem=0
#SBATCH --time=30
#
# A commtune sweep on every node of a Slurm job. Its arguments are those of `commtune sweep`:
#
#     sbatch --nodes=8 commtune.sbatch new-node --out runs/rack
#
# Every node must see this Python, with commtune in it.
python=${COMMTUNE_PYTHON:-python3}

RESERVE_S=90 # of the job's time, for the last launch to end and the results to be written
JOIN_S=300

# Slurm may put one list of GPUs in three variables. HIP would apply it a second time to what ROCr
# has left, and Ray refuses ROCr's variable unless HIP's is set too.
settle_gpu_filters() {
  local listed=${ROCR_VISIBLE_DEVICES:-${CUDA_VISIBLE_DEVICES:-}}
  gpus=${SLURM_GPUS_ON_NODE:-8}
  [[ -n $listed ]] && gpus=$(tr , '\n' <<<"$listed" | wc -l)
  if [[ -n ${ROCR_VISIBLE_DEVICES:-} ]]; then
    HIP_VISIBLE_DEVICES=$(seq -s , 0 $((gpus - 1)))
    export HIP_VISIBLE_DEVICES
    unset CUDA_VISIBLE_DEVICES GPU_DEVICE_ORDINAL
  fi
}

# Benchmarks start steps of their own, through srun or mpirun, which would take on this one's shape.
forget_step() {
  unset "${!SLURM_CPU_BIND@}" "${!SLURM_MEM_BIND@}" "${!SLURM_GPU_BIND@}" "${!SLURM_TRES_@}"
  unset "${!SLURM_NTASKS@}" SLURM_NPROCS SLURM_CPUS_PER_TASK SRUN_CPUS_PER_TASK
  unset SLURM_DISTRIBUTION SLURM_MPI_TYPE SLURM_GPUS_PER_TASK SLURM_HINT
  export SLURM_OVERLAP=1 SLURM_EXPORT_ENV=ALL
}

# Ports are left to the system, as the head shares its node with a worker.
ray_start() {
  exec "$python" -m ray.scripts.scripts start --block --num-cpus=0 --disable-usage-stats \
    --min-worker-port=0 --max-worker-port=0 --dashboard-agent-listen-port=0 \
    --object-store-memory=$((256 << 20)) --temp-dir="$folder" "$@" >/dev/null
}

new_folder() {
  folder=$(mktemp -d /tmp/commtune-ray.XXXXXX) || exit # a short path, for Ray's sockets
  trap clear_up EXIT
  trap 'exit 143' TERM
}

clear_up() {
  trap '' TERM
  exec 3>&-
  [[ -n ${workers:-} ]] && wait "$workers"
  kill $(jobs -p) 2>/dev/null
  wait
  rm -rf "$folder"
}

# It ends when its input does. A signal to srun would kill it before it has cleared up.
worker() {
  settle_gpu_filters
  forget_step
  new_folder
  ray_start --address="$1" --num-gpus="$gpus" &
  cat <&0 >/dev/null &
  wait -n
}

# The head takes no GPUs, so that it alone can have a home of its own. With this file there, it
# does not ask cloud metadata addresses where it is running.
head_node() {
  echo '{}' >"$folder/ray_bootstrap_config.yaml"
  PYTHONUSERBASE=${PYTHONUSERBASE:-$HOME/.local} HOME=$folder ray_start --head \
    --node-ip-address="$ip" --port="$port" --num-gpus=0 --include-dashboard=false
}

wait_for_workers() {
  exec timeout $JOIN_S "$python" - "$ip:$port" "$SLURM_JOB_NUM_NODES" <<'PYTHON'
import sys, time, ray
ray.init(address=sys.argv[1], logging_level="ERROR")
while sum(n["Alive"] and "GPU" in n["Resources"] for n in ray.nodes()) < int(sys.argv[2]):
    time.sleep(0.5)
PYTHON
}

start_ray() {
  local step=(srun --overlap --whole --cpu-bind=none --mpi=none --ntasks-per-node=1)
  # This node's address as another node sees it, which its host name need not resolve to.
  ip=$("${step[@]}" -N1 -n1 --exclude="$SLURMD_NODENAME" printenv SLURM_LAUNCH_NODE_IPADDR) || exit
  port=$((20000 + SLURM_JOB_ID % 10000))

  # The token keeps out other users of these nodes.
  RAY_AUTH_TOKEN=$("$python" -c 'import secrets; print(secrets.token_hex())') || exit
  export RAY_AUTH_TOKEN RAY_AUTH_MODE=token RAY_USAGE_STATS_ENABLED=0 python
  export RAY_EXPERIMENTAL_NOSET_{HIP,ROCR,CUDA}_VISIBLE_DEVICES=1
  export RAY_GRACEFUL_SHUTDOWN_DRAIN_TIMEOUT_S=0
  export -f settle_gpu_filters forget_step ray_start new_folder clear_up worker

  new_folder
  head_node &
  until (: <>"/dev/tcp/$ip/$port") 2>/dev/null; do # a worker would wait only 20 s
    kill -0 $! 2>/dev/null && ((SECONDS < JOIN_S)) || give_up "Ray's head did not start"
    sleep 0.5
  done
  # A node that is lost does not take the others' workers with it.
  mkfifo "$folder/input"
  "${step[@]}" -N "$SLURM_JOB_NUM_NODES" -n "$SLURM_JOB_NUM_NODES" --no-kill --wait=0 \
    --kill-on-bad-exit=0 bash -c 'worker "$1"' worker "$ip:$port" <"$folder/input" &
  workers=$!
  exec 3>"$folder/input"
  wait_for_workers &
  wait -n && ! kill -0 $! 2>/dev/null || give_up "not every node joined Ray"
}

give_up() {
  echo "error: $1 at $ip:$port" >&2
  exit 1
}

main() {
  local options=() end left
  settle_gpu_filters
  forget_step
  if ((${SLURM_JOB_NUM_NODES:?submit this script with sbatch} > 1)); then
    start_ray
    options+=(--ray "$ip:$port")
  fi
  end=$(SLURM_TIME_FORMAT=%s squeue --noheader --jobs="$SLURM_JOB_ID" --format=%e)
  if [[ $end =~ ^[0-9]+$ ]]; then
    left=$((end - $(date +%s) - RESERVE_S))
    options+=(--time-limit "$((left > 1 ? left : 1))s")
  fi
  trap : TERM # the sweep gets it too, and writes what it has
  echo "commtune sweep ${options[*]}"
  "$python" -m commtune sweep "${options[@]}" "$@"
}

if [[ ${BASH_SOURCE[0]} == "$0" ]]; then
  main "$@"
fi
