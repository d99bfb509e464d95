#!/bin/bash
# api-server.sh DIRECTORY: starts the cluster's API server, and waits until it is ready.
set -euo pipefail
source "$(dirname "$0")/common.sh"
load_cluster "$1"
cd "$1"

GOGC=200 start_server kube-apiserver --etcd-servers http://127.0.0.1:2379 --advertise-address "$ADDRESS" \
  --service-cluster-ip-range "$SERVICES.0/24" --authorization-mode Node,RBAC \
  --tls-cert-file pki/server.crt --tls-private-key-file pki/server.key --client-ca-file pki/ca.crt \
  --service-account-key-file pki/accounts.key --service-account-signing-key-file pki/accounts.key \
  --service-account-issuer https://kubernetes.default.svc --kubelet-preferred-address-types InternalIP \
  --kubelet-client-certificate pki/admin.crt --kubelet-client-key pki/admin.key --enable-priority-and-fairness=false
retry_command 240 kubectl get --raw /readyz
