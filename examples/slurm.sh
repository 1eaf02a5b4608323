#!/usr/bin/env bash
# Build one store with a Slurm job array, then merge and cluster it.
# Usage: slurm.sh INPUT CLUSTERS [SHARES], from a folder that all nodes can see.
set -euo pipefail
export INPUT=$1 CLUSTERS=$2 SHARES=${3:-32}
export MKCF_MAX_MEMORY=1G
resources=(--cpus-per-task=4 --mem=1200M --requeue)

shares=$(sbatch --parsable "${resources[@]}" --array="1-$SHARES" \
    --wrap='mkcf build-kernels "$INPUT" --part "$SLURM_ARRAY_TASK_ID/$SHARES"')

# afterany, not afterok: the merge computes whatever a failed share has left.
sbatch "${resources[@]}" --dependency="afterany:${shares%%;*}" \
    --wrap='mkcf build-kernels "$INPUT" && mkcf cluster -k "$CLUSTERS"'
