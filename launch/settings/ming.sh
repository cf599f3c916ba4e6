#!/usr/bin/env bash
# Ming-Lite-Omni v1.5, every language weight, on 1, 8, 16 or 64 GPUs of 80 GB. Not yet run at this size.
#
#   launch/settings/ming.sh 8 --data-path train.json --save runs/ming
#   launch/settings/ming.sh 64 --data-path train.json --save runs/ming
#
# Give your site's partition and account through SBATCH_PARTITION and SBATCH_ACCOUNT.
set -euo pipefail

# Sixteen samples a device, of about 1,000 tokens, are two full passes. 64 GPUs take eight, since the nodes'
# gradients meet once a step. One GPU needs 270 GB of host memory for --offload.
case ${1:-} in
1) nodes=1 flags=(--global-batch-size 128 --offload) ;;
8) nodes=1 flags=(--global-batch-size 128 --expert-parallel 8) ;;
16) nodes=2 flags=(--global-batch-size 256 --expert-parallel 8 --shard-within-node) ;;
64) nodes=8 flags=(--global-batch-size 4096 --expert-parallel 8 --shard-within-node) ;;
*) echo "usage: $0 1|8|16|64 --data-path FILE --save FOLDER [other flags]" >&2 && exit 2 ;;
esac
gpus=$(($1 / nodes))
shift

exec sbatch --nodes "$nodes" --gpus-per-node "$gpus" --cpus-per-task $((8 * gpus)) --mem 0 --time 4:00:00 \
    launch/slurm.sbatch train_ming_fsdp.py --load inclusionAI/Ming-Lite-Omni-1.5 \
    --lr 5e-6 "${flags[@]}" "$@"
