#!/bin/bash
# start-cluster.sh DIRECTORY DOMAIN: starts a cluster in new namespaces, and links them to the lab's network.
set -euo pipefail
source "$(dirname "$0")/common.sh"

mkdir -p "$1"
cd "$1"
echo "$2" >domain
for index in {10..59}; do
  if ln -sT "$1" "$STATE/indexes/$index" 2>/dev/null; then
    echo "$index" >index
    break
  fi
done
[[ -e index ]] || exit_with_error "cannot start $1: the lab already has 50 clusters"

start_in_namespaces cluster.sh
# A cluster that reuses an index also reuses its MAC addresses, which peers may have cached.
ip link add "hub-$index" type veth peer name eth0 address "02:00:00:00:00:$index" netns "$pid"
ip link set "hub-$index" master lab up
ip link add "wan-$index" type veth peer name wan address "02:00:00:00:01:$index" netns "$pid"
ip link set "wan-$index" master wan up

# A third link carries a suite's own traffic, so that it can observe a member that is partitioned from the hub.
ip link add "side-$index" type veth peer name side netns "$pid"
ip address add "10.201.$index.1/24" dev "side-$index"
ip link set "side-$index" up
ip route add "10.96.$index.0/24" via "10.201.$index.2"
ip route add "10.244.$index.0/24" via "10.201.$index.2"
wait_until_ready
