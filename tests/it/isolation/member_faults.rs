//! Faults in the controller of one member.

use std::time::Duration;

use serde_json::{Value, json};

use crate::harness::{TestHub, TestServer, assert_stays_true_for, wait_until};

const DEFINITIONS: &str = "
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata: {name: gizmos.faults.example}
spec:
  group: faults.example
  scope: Namespaced
  names: {kind: Gizmo, plural: gizmos}
  versions:
    - name: v1
      served: true
      storage: true
      schema: {openAPIV3Schema: {type: object, x-kubernetes-preserve-unknown-fields: true}}
";

const POLICIES: &str = "
apiVersion: config.karmada.io/v1alpha1
kind: ResourceInterpreterCustomization
metadata: {name: gizmo}
spec:
  target: {apiVersion: faults.example/v1, kind: Gizmo}
  customizations:
    healthInterpretation:
      luaScript: function InterpretHealth(object) return object.failed == nil end
---
apiVersion: policy.karmada.io/v1alpha1
kind: ClusterPropagationPolicy
metadata: {name: gizmos}
spec:
  resourceSelectors: [{apiVersion: faults.example/v1, kind: Gizmo}]
  placement: {clusterAffinity: {clusterNames: [eu]}}
";

#[test]
fn deeply_nested_member_object_affects_only_its_own_health() {
    let hub = TestHub::start_without_members();
    let member = TestServer::start_member("eu");
    for server in [&member, &hub.server] {
        server.apply_objects(DEFINITIONS);
        server.wait_for_resource("Gizmo");
    }
    hub.add_member(&member);
    let namespace = hub.create_namespace("faults");
    hub.apply_objects(POLICIES);
    let apply_gizmo = |name: &str, size: u32| {
        hub.apply_objects(json!({
            "apiVersion": "faults.example/v1",
            "kind": "Gizmo",
            "metadata": {"name": name, "namespace": namespace},
            "spec": {"size": size},
        }))
    };
    let wait_for_health = |name: &str, health: &str| {
        let has_health = |binding: &Value| {
            let group = &binding["status"]["clusters"][0];
            group["state"] == "Applied" && group["health"].as_str().unwrap_or("Unknown") == health
        };
        hub.wait_for_object(
            "ResourceBinding",
            &namespace,
            &format!("{name}-gizmo.faults.example"),
            has_health,
        )
    };
    for name in ["deep", "other"] {
        apply_gizmo(name, 1);
        wait_for_health(name, "Healthy");
    }

    let nested = (0..200).fold(json!(1), |value, _| json!([value]));
    let patch = json!({"injected": nested}).to_string();
    let arguments = [
        "patch",
        "gizmo",
        "deep",
        "-n",
        &namespace,
        "--type=merge",
        "-p",
        &patch,
    ];
    member.run_kubectl(&arguments);
    let binding = wait_for_health("deep", "Unknown");
    assert!(
        binding["status"].to_string().contains("nested"),
        "{binding}"
    );

    hub.restart_controller();
    member.patch_object("Gizmo", &namespace, "other", json!({"failed": true}));
    wait_for_health("other", "Unhealthy");
    let write_count = member.count_resource_writes("gizmos");
    apply_gizmo("other", 2);
    wait_until("the edit is counted", || {
        member.count_resource_writes("gizmos") > write_count
    });
    assert_stays_true_for(Duration::from_secs(1), "only the edit is written", || {
        member.count_resource_writes("gizmos") == write_count + 1
    });
    wait_for_health("deep", "Unknown");
}
