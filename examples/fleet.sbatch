#!/usr/bin/env bash
#SBATCH --job-name=kvrelay
#SBATCH --nodes=3
#SBATCH --exclusive
#
# A split fleet: a prefill server on the first machine, and a decode node on each of the others.
#     RANKS=8 sbatch --gpus-per-node=8 examples/fleet.sbatch --model MODEL
# The arguments go to both roles. Set KVRELAY_API_KEY and KVRELAY_NODE_SECRET first.
set -euo pipefail
unset MASTER_ADDR  # Each server's ranks meet on its own machine.

mapfile -t hosts < <(scontrol show hostnames "$SLURM_JOB_NODELIST")
# Each srun is one server, and its tasks are that server's tensor-parallel ranks.
start() {
    srun --overlap --nodes=1 --nodelist="$1" --ntasks="${RANKS:-1}" --cpu-bind=none \
        kvrelay "${@:2}" --host=0.0.0.0
}

nodes=()
for host in "${hosts[@]:1}"; do
    start "$host" decode "$@" &
    nodes+=("$host:50052")
done
echo "clients connect to ${hosts[0]}:50051, or to http://${hosts[0]}:8000"
start "${hosts[0]}" prefill "$@" --decode="$(IFS=,; echo "${nodes[*]}")"
