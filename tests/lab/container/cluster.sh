#!/bin/bash
# The first process of one cluster. The hub is a control plane alone; a member is also its first node.
set -euo pipefail
source "$(dirname "$0")/common.sh"
load_cluster "$PWD"

hostname "$NAME"
retry_command 30 ip link show side
ip address add "$ADDRESS/24" dev eth0
ip address add "10.203.0.$INDEX/24" dev wan
ip address add "$SIDE/24" dev side
for link in lo eth0 wan side; do ip link set "$link" up; done
ip route add default via 10.200.0.1
for index in {10..59}; do
  ((index == INDEX)) || printf 'route add %s.0/24 via 10.203.0.%s\n' "10.96.$index" "$index" "10.244.$index" "$index"
done | ip -batch -
# Packets for a node that is gone are dropped with no ICMP error, as on a real network.
ip route add blackhole "$PODS.0/24"
ip route add blackhole "10.202.$INDEX.0/24"

"$STATE/container/control-plane.sh"
[[ $NAME == hub ]] || "$STATE/container/member.sh"
retry_command 120 kubectl get serviceaccount default
touch ready
# A shell that waits also reaps the orphans of its namespace.
sleep infinity &
wait
