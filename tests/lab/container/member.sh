#!/bin/bash
# Makes a cluster's namespaces its first node, and the router, Service proxy and DNS server of all its nodes.
set -euo pipefail
source "$(dirname "$0")/common.sh"
use_container_runtime

cat >Corefile <<END
.:53 {
  errors
  bind $ADDRESS
  reload 2s 1s
  hosts /dev/null {
    10.203.0.1 s3.lab.test
    reload 0
    fallthrough
  }
  kubernetes $(<domain) {
    kubeconfig $KUBECONFIG $NAME
    ttl 5
  }
  cache 5
}
END

start_server kube-scheduler --kubeconfig kubeconfig --leader-elect=false --secure-port 0
start_server coredns -conf Corefile
"$STATE/container/volumes.sh" >volumes.log 2>&1 &
"$STATE/container/node.sh" "$NAME" "$ADDRESS" "$PODS.0/26"
# Pods keep their addresses inside the cluster and towards other members' pods.
iptables -t nat -A POSTROUTING -o eth0 -j MASQUERADE
iptables -t nat -A POSTROUTING -d 10.203.0.1 -j MASQUERADE
start_server kube-proxy --kubeconfig kubeconfig --proxy-mode iptables --cluster-cidr "$PODS.0/24" \
  --conntrack-max-per-core 0 --conntrack-tcp-timeout-established 0 --conntrack-tcp-timeout-close-wait 0
