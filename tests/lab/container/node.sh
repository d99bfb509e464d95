#!/bin/bash
# node.sh NAME ADDRESS POD_SUBNET: starts containerd and the kubelet in the current namespaces.
set -euo pipefail
source "$(dirname "$0")/common.sh"
use_container_runtime

rm -rf lib containerd.sock
mkdir -p lib log cni
retry_command 600 test -e "$STATE/image-store/ready"
cp -al "$STATE/image-store/containerd" lib/
# Unlike the layers, containerd's databases are modified in place.
(cd "$STATE/image-store" && find containerd -name '*.db' -exec cp --remove-destination {} "$OLDPWD/lib/{}" ';')
mount --bind lib /var/lib
mount --bind log /var/log
mount -t tmpfs tmpfs /run
mount --make-rshared /
sysctl -qw net.ipv4.ip_forward=1 net.bridge.bridge-nf-call-iptables=1 # Both belong to this network namespace.

cat >containerd.toml <<END
version = 2
disabled_plugins = ["io.containerd.internal.v1.opt"]
[plugins."io.containerd.grpc.v1.cri"]
sandbox_image = "registry.k8s.io/pause:3.10"
disable_cgroup = true
disable_apparmor = true
disable_hugetlb_controller = true
restrict_oom_score_adj = true
cni = { bin_dir = "$runtime/lib/cni", conf_dir = "$PWD/cni" }
END
cat >cni/pods.conflist <<END
{"cniVersion": "1.0.0", "name": "pods", "plugins": [{"type": "bridge", "bridge": "pods", "isDefaultGateway": true,
  "hairpinMode": true, "ipam": {"type": "host-local", "subnet": "$3"}}]}
END
cat >kubelet.yaml <<END
apiVersion: kubelet.config.k8s.io/v1beta1
kind: KubeletConfiguration
featureGates: {KubeletInUserNamespace: true}
cgroupsPerQOS: false
enforceNodeAllocatable: []
failSwapOn: false
imageGCHighThresholdPercent: 100
evictionHard: {nodefs.available: 100Mi}
volumePluginDir: $PWD/plugins
resolvConf: ""
clusterDNS: [$ADDRESS]
clusterDomain: $(<"$CLUSTER/domain")
localStorageCapacityIsolation: false
authentication: {x509: {clientCAFile: $CLUSTER/pki/ca.crt}}
END

# Its socket is in the node's directory, so that a suite can import images of its own.
start_server containerd --config containerd.toml --address "$PWD/containerd.sock"
retry_command 60 test -S containerd.sock
mkdir -p /run/containerd
ln -s "$PWD/containerd.sock" /run/containerd/
shopt -s nullglob
for image in "$LAB"/images/*.image "$CLUSTER"/../images/*.image; do
  [[ $image -ot $STATE/image-store/started ]] || ctr --namespace k8s.io images import "$image"
done

start_server kubelet --config kubelet.yaml --kubeconfig "$KUBECONFIG" --node-ip "$2" --housekeeping-interval 1m
retry_command 180 kubectl wait --for=condition=Ready "node/$1" --timeout=20s
