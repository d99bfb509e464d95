#!/bin/bash
# The lab's first process: two bridges with no link to the host. Clusters are added later, by start-cluster.sh.
set -euo pipefail
source "$(dirname "$0")/common.sh"

mount -t proc proc /proc
mount -t tmpfs tmpfs /run
mkdir home indexes image-store
ip link set lo up
# Without an address of its own, a bridge takes one from its ports, and ARP caches go stale as clusters start and stop.
ip link add lab address 02:00:00:00:00:01 type bridge
ip address add 10.200.0.1/24 dev lab
ip link set lab up
ip link add wan address 02:00:00:00:01:01 type bridge
ip address add 10.203.0.1/24 dev wan
ip link set wan up

unshare --mount --wd image-store "$STATE/container/image-store.sh" >image-store.log 2>&1 </dev/null &
touch ready
cat >/dev/null
