#!/bin/bash
# worker.sh NAME ADDRESS POD_SUBNET: the first process of a worker node.
set -euo pipefail
source "$(dirname "$0")/common.sh"

hostname "$1"
retry_command 30 ip link show eth0
ip address add "$2/32" dev eth0
for link in lo eth0; do ip link set "$link" up; done
ip route add default via "$ADDRESS" dev eth0 onlink

"$STATE/container/node.sh" "$@"
touch ready
# A shell that waits also reaps the orphans of its namespace.
sleep infinity &
wait
