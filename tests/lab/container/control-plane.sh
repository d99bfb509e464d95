#!/bin/bash
# Starts a cluster's etcd, API server and controller manager. One admin certificate serves every client.
set -euo pipefail
source "$(dirname "$0")/common.sh"

# create_certificate FILE SUBJECT OPTION...
create_certificate() {
  openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 30 \
    -keyout "pki/$1.key" -out "pki/$1.crt" -subj "$2" "${@:3}"
}

print_kubeconfig() {
  cat <<END
apiVersion: v1
kind: Config
current-context: $NAME
contexts: [{name: $NAME, context: {cluster: $NAME, user: $NAME}}]
clusters:
- name: $NAME
  cluster: {server: "https://$1:6443", certificate-authority-data: $(base64 -w0 pki/ca.crt)}
users:
- name: $NAME
  user: {client-certificate-data: $(base64 -w0 pki/admin.crt), client-key-data: $(base64 -w0 pki/admin.key)}
END
}

mkdir pki
leaf=(-CA pki/ca.crt -CAkey pki/ca.key -addext "basicConstraints=critical,CA:FALSE")
create_certificate ca "/CN=$NAME"
create_certificate admin /O=system:masters/CN=admin "${leaf[@]}"
create_certificate server /CN=server "${leaf[@]}" \
  -addext "subjectAltName=IP:$ADDRESS,IP:$SIDE,IP:$SERVICES.1,DNS:kubernetes.default.svc"
openssl ecparam -name prime256v1 -genkey -noout -out pki/accounts.key
print_kubeconfig "$ADDRESS" >kubeconfig
print_kubeconfig "$SIDE" >side.kubeconfig

# A single etcd node needs no frequent heartbeats, and they use CPU when idle.
start_server etcd --data-dir etcd --heartbeat-interval 500 --election-timeout 2500
"$STATE/container/api-server.sh" "$PWD"

controllers='*'
[[ $NAME != hub ]] || controllers=namespace,garbagecollector,serviceaccount,serviceaccount-token
start_server kube-controller-manager --kubeconfig kubeconfig --leader-elect=false --secure-port 0 --controllers "$controllers" \
  --root-ca-file pki/ca.crt --service-account-private-key-file pki/accounts.key --flex-volume-plugin-dir "$PWD/plugins"
