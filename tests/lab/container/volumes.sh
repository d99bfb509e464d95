#!/bin/bash
# The cluster's volume provisioner: creates a directory and a PersistentVolume for each pending PVC.
set -uo pipefail

# A volume of `local` exists only on the node of its first pod. One of `network` is reachable from every node.
kubectl create -f - <<END
apiVersion: storage.k8s.io/v1
kind: StorageClass
metadata: {name: local, annotations: {storageclass.kubernetes.io/is-default-class: "true"}}
provisioner: lab.test/directory
volumeBindingMode: WaitForFirstConsumer
---
apiVersion: storage.k8s.io/v1
kind: StorageClass
metadata: {name: network}
provisioner: lab.test/directory
END

fields='{.status.phase}|{.metadata.namespace}|{.metadata.name}|{.metadata.uid}|{.spec.resources.requests.storage}'
fields+='|{.spec.accessModes}|{.spec.storageClassName}|{.spec.volumeName}'
fields+='|{.metadata.annotations.volume\.kubernetes\.io/selected-node}'
# The API server closes every watch after a timeout.
while sleep 1; do
  kubectl get persistentvolumeclaims --all-namespaces --watch -o jsonpath="$fields"'{"\n"}' |
    while IFS='|' read -r phase namespace name uid size modes class volume node; do
      directory=$PWD/volumes/$uid
      [[ $phase == Pending && -z $volume && ! -e $directory ]] || continue
      if [[ $class == network ]]; then
        condition='operator: Exists'
      elif [[ $class == local && -n $node ]]; then
        condition="operator: In, values: [$node]"
      else
        continue
      fi
      install -d -m 777 "$directory"
      kubectl create --validate=false -f - <<END || rmdir "$directory"
apiVersion: v1
kind: PersistentVolume
metadata: {name: "$uid"}
spec:
  storageClassName: $class
  capacity: {storage: "$size"}
  accessModes: $modes
  claimRef: {namespace: "$namespace", name: "$name", uid: "$uid"}
  local: {path: "$directory"}
  nodeAffinity:
    required: {nodeSelectorTerms: [{matchExpressions: [{key: kubernetes.io/hostname, $condition}]}]}
END
    done
done
