# Clusters for trying the policies in the parent directory with no server:
#
#   pennant render -R -f policies/overrides --cluster berlin
apiVersion: cluster.karmada.io/v1alpha1
kind: ClusterList
items:
  - metadata: {name: berlin, labels: {tier: large}}
    spec: {region: eu}
  - metadata: {name: oregon, labels: {tier: small}}
    spec: {region: us}
  - metadata: {name: sydney}
    spec: {region: ap}
