#!/usr/bin/env bash
# A job on several nodes, with one Dask-CUDA worker for each GPU.
#   sbatch jobs/dask_cuda.slurm jobs/synthetic.toml
# The job's files must be on a file system that every node shares.
#
#SBATCH --job-name=gpuprior
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=4
#SBATCH --exclusive
#SBATCH --time=02:00:00
#SBATCH --signal=B:TERM@120
set -euo pipefail

job=${1:?name a job file}
workers=$((SLURM_JOB_NUM_NODES * SLURM_GPUS_ON_NODE))
private=$(mktemp -d "$PWD/.gpuprior-$SLURM_JOB_ID.XXXX")
trap 'kill $(jobs -p) 2>/dev/null || true; rm -rf "$private"' EXIT

# Whoever can reach an open Dask port can run code as you, so every connection must show this key.
openssl req -x509 -newkey rsa:2048 -nodes -days 7 -subj /CN=gpuprior \
  -keyout "$private/key.pem" -out "$private/cert.pem" 2>/dev/null
export DASK_DISTRIBUTED__COMM__REQUIRE_ENCRYPTION=True
export DASK_DISTRIBUTED__COMM__TLS__CA_FILE=$private/cert.pem
for role in SCHEDULER WORKER CLIENT; do
  export "DASK_DISTRIBUTED__COMM__TLS__${role}__CERT=$private/cert.pem"
  export "DASK_DISTRIBUTED__COMM__TLS__${role}__KEY=$private/key.pem"
done

dask scheduler --protocol tls --scheduler-file "$private/scheduler.json" \
  --no-dashboard --dashboard-address 127.0.0.1:0 &
srun dask cuda worker --scheduler-file "$private/scheduler.json" --nthreads 4 \
  --no-dashboard --dashboard-address 127.0.0.1:0 &

gpuprior run "$job" --device cuda --cluster "$private/scheduler.json" --workers "$workers" --timeout 300 &
client=$!
# Near the time limit, stop in a state from which `gpuprior score` can finish the output folder.
trap 'kill "$client"; wait "$client"' TERM
wait "$client"
