#!/usr/bin/env bash
# Starts this node's share of a job. Run the same line on every node:
#
#   NODES=2 HEAD=first-node launch/node.sh train_ming_fsdp.py --load ... --save ...
#
# NODES      how many nodes take part (default 1)
# HEAD       the name or address of one of them, which all can reach (needed when NODES > 1)
# IS_HEAD    1 on that node and 0 elsewhere, if HEAD is not how it names itself
# PORT       a free port there (default 29400)
# PROCESSES  on each node (default: one for each accelerator, or 1)
# PEER       any other node than HEAD, which tells the head what network the job is on (optional)
# PYTHON     the interpreter (default: python)
set -euo pipefail

if (($# == 0)); then
    echo "usage: [NODES=2 HEAD=first-node] $0 train_RECIPE.py [its flags]" >&2
    exit 2
fi
python=${PYTHON:-python}
nodes=${NODES:-1}
processes=${PROCESSES:-$("$python" -c 'import torch; print(max(1, torch.accelerator.device_count()))')}

# Prints the network interface by which this node reaches a host, or which has its address. Never the loopback.
interface_towards() {
    local address device
    address=$(getent ahosts "$1" | awk '$1 !~ /^(127\.|::1$|fe80:)/ { print $1; exit }')
    [[ -n $address ]] || return 0
    device=$(ip -o route get "$address" | device_of_route)
    [[ $device != lo ]] || device=$(ip -o address show to "$address" | awk '{ print $2; exit }')
    [[ $device == lo ]] || echo "$device"
}
device_of_route() { sed -n 's/.* dev \([^ ]*\).*/\1/p' | head -n 1; }

# gloo listens where a node's own name points, which on many systems is the loopback, out of the others' reach.
# If HEAD itself is given as the loopback, all nodes are on one machine.
if ((nodes > 1)) && [[ -z ${GLOO_SOCKET_IFNAME:-} && ! ${HEAD:-localhost} =~ ^(localhost$|127\.|\[?::1\]?$) ]]; then
    set +e +o pipefail # a system may lack these commands
    interface=$(interface_towards "${HEAD//[][]/}" 2>/dev/null)
    [[ -n $interface || -z ${PEER:-} ]] || interface=$(interface_towards "$PEER" 2>/dev/null)
    [[ -n $interface ]] || interface=$(ip -o route show default 2>/dev/null | device_of_route)
    [[ -z $interface ]] || export GLOO_SOCKET_IFNAME=$interface
    set -e -o pipefail
fi

meeting=(--standalone)
if ((nodes > 1)) || [[ -n ${HEAD:-} ]]; then
    meeting=(
        --nnodes "$nodes" --rdzv-backend c10d --rdzv-id "${JOB_ID:-plainloop}"
        --rdzv-endpoint "${HEAD:?name the node on which the others meet}:${PORT:-29400}"
        --rdzv-conf "read_timeout=600${IS_HEAD:+,is_host=$IS_HEAD}"
    )
fi

# After a signal, torchrun kills its workers in 30 seconds, which is too soon for a large checkpoint.
# Older releases, such as 2.11, ignore this variable.
export TORCH_ELASTIC_SHUTDOWN_TIMEOUT=${TORCH_ELASTIC_SHUTDOWN_TIMEOUT:-900}
exec "$python" -m torch.distributed.run "${meeting[@]}" --nproc-per-node "$processes" \
    --signals-to-handle SIGTERM,SIGINT,SIGHUP,SIGQUIT,SIGUSR1 "$@"
