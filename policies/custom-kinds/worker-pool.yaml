# A custom kind, and the hooks that let the hub divide its replicas, evaluate its health and aggregate its status.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: workerpools.example.com
spec:
  group: example.com
  names: {kind: WorkerPool, plural: workerpools}
  scope: Namespaced
  versions:
  - name: v1
    served: true
    storage: true
    subresources: {status: {}}
    schema:
      openAPIV3Schema:
        type: object
        properties:
          spec:
            type: object
            properties:
              workers: {type: integer}
              settings: {type: string, description: The name of a ConfigMap.}
              paused: {type: boolean}
          status:
            type: object
            properties:
              readyWorkers: {type: integer}
---
apiVersion: config.karmada.io/v1alpha1
kind: ResourceInterpreterCustomization
metadata:
  name: worker-pool
spec:
  target: {apiVersion: example.com/v1, kind: WorkerPool}
  customizations:
    replicaResource:
      luaScript: |
        function GetReplicas(pool)
          return pool.spec.workers, {resourceRequest = {cpu = "250m"}}
        end
    replicaRevision:
      luaScript: |
        function ReviseReplica(pool, share)
          pool.spec.workers = share
          return pool
        end
    retention:
      luaScript: |
        -- Each member may pause its own pool.
        function Retain(pool, live)
          pool.spec.paused = live.spec.paused
          return pool
        end
    dependencyInterpretation:
      luaScript: |
        function GetDependencies(pool)
          if pool.spec.settings == nil then return {} end
          return {{apiVersion = "v1", kind = "ConfigMap", namespace = pool.metadata.namespace, name = pool.spec.settings}}
        end
    healthInterpretation:
      luaScript: |
        function InterpretHealth(live)
          return live.status ~= nil and live.status.readyWorkers == live.spec.workers
        end
    statusAggregation:
      luaScript: |
        function AggregateStatus(pool, items)
          local ready = 0
          for _, item in ipairs(items) do
            ready = ready + (item.status and item.status.readyWorkers or 0)
          end
          pool.status = {readyWorkers = ready}
          return pool
        end
