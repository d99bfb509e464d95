#!/bin/bash
# start-worker.sh DIRECTORY NUMBER: starts worker node NUMBER, from 1 to 3, and links it to its cluster's first node.
set -euo pipefail
source "$(dirname "$0")/common.sh"
use_container_runtime
load_cluster "$1"

link=worker-$2 address=10.202.$INDEX.$2 subnet=$PODS.$(($2 * 64))/26
run_on_first_node() {
  nsenter --target "$(<"$CLUSTER/pid")" --net "$@"
}

mkdir -p "$CLUSTER/$NAME-$link"
cd "$CLUSTER/$NAME-$link"
start_in_namespaces worker.sh "$NAME-$link" "$address" "$subnet"
run_on_first_node ip link delete "$link" 2>/dev/null || true # The kernel frees a killed node's link asynchronously.
run_on_first_node ip link add "$link" type veth peer name eth0 netns "$pid"
run_on_first_node ip link set "$link" up
run_on_first_node ip route add "$address" dev "$link" src "$ADDRESS"
run_on_first_node ip route add "$subnet" via "$address" dev "$link" src "$ADDRESS"
# Only the first node translates Service addresses, so replies between pods of one worker must return through it.
run_on_first_node iptables -t nat -A POSTROUTING -s "$subnet" -d "$subnet" -j MASQUERADE
run_on_first_node sysctl -qw net.ipv4.conf.{all,"$link"}.send_redirects=0
wait_until_ready
