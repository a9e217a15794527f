#!/usr/bin/env bash
# Trains one job on a replica for each driver, each in a network namespace of its own, and fails
# unless their weights end with the same hash. It needs Linux, root and iproute2.
#
#     cargo build --release && scripts/namespaces.sh MESA26.json MESA22.json MESA26.json
set -euo pipefail
root=$(realpath "$(dirname "${BASH_SOURCE[0]}")/..")
if (($# < 2)); then
    echo "Give the manifests of at least two Vulkan drivers, which may be the same." >&2
    exit 2
fi
mapfile -t drivers < <(realpath -e "$@")
((${#drivers[@]} == $#))
cd "$root"

folder=$(mktemp -d)
made=()
clean_up() {
    jobs -p | xargs --no-run-if-empty kill 2>/dev/null || true
    printf '%s\n' "${made[@]}" | xargs --no-run-if-empty -n1 ip netns delete
    rm -rf "$folder"
}
trap clean_up EXIT
add_namespace() {
    ip netns add "$1"
    made+=("$1")
}

# The bridge has a namespace too, so this machine's own network is left as it is.
switch=motley-$$-switch
add_namespace "$switch"
ip -n "$switch" link add bridge0 up type bridge
for host in "${!drivers[@]}"; do
    own=motley-$$-$host
    add_namespace "$own"
    ip -n "$switch" link add "port$host" master bridge0 up type veth peer name eth0 netns "$own"
    ip -n "$own" address add "10.0.0.$((host + 1))/24" dev eth0
    ip -n "$own" link set eth0 up
    ip -n "$own" link set lo up
done

start() {
    VK_DRIVER_FILES=${drivers[$1]} MOTLEY_CACHE=$folder/cache-$1 \
        ip netns exec "motley-$$-$1" timeout 900 target/release/motley "${@:2}" --devices 0 &
}
start 0 train examples/quickstart/train.toml --out "$folder/run" --steps 30 \
    --precision f16 --hosts $# --dp $# --pp 1 2> >(tee "$folder/log" >&2)
hosts=($!)
while [[ ! -e $folder/run/ticket ]]; do
    kill -0 "${hosts[0]}"
    sleep 0.1
done
for ((host = 1; host < $#; host++)); do
    start "$host" join "$folder/run/ticket"
    hosts+=($!)
done
for process in "${hosts[@]}"; do
    wait "$process"
done

# The coordinator gives a hash only if all replicas agree, and would go on without a lost one.
grep -q "Weight hash: " "$folder/log"
[[ $(grep "^Plan: " "$folder/log" | tail -n 1) == *"dp $#,"* ]]
echo "The weights of all $# replicas hash the same."
