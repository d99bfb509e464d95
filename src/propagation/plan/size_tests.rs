//! Tests that a binding stays below etcd's request limit in a large fleet.

use jiff::Timestamp;
use serde_json::{Value, json};

use super::plan_all_objects;
use crate::api::binding::{
    BindingDependency, BindingSpec, ObjectRef, RenderedObjectRef, ResourceBinding, TargetCluster,
    build_binding_manifest,
};
use crate::api::object::ObjectKey;

const MEMBER_COUNT: usize = 5000;

/// Names of the maximum length, sorted.
fn iter_cluster_names() -> impl Iterator<Item = String> {
    (0..MEMBER_COUNT).map(|index| format!("{index:0>48}"))
}

#[test]
fn cluster_lists_of_large_binding_are_packed_and_round_trip() {
    let template = ObjectKey::new("apps/v1", "Deployment", "shop", "web");
    let build_subset = |index: usize| iter_cluster_names().step_by(2 + index % 3).collect();
    let object = ObjectRef::new("apps/v1", &template);
    let mut spec = BindingSpec {
        clusters: iter_cluster_names()
            .map(|name| TargetCluster {
                name,
                replicas: Some(1000),
            })
            .collect(),
        required_on: iter_cluster_names().collect(),
        ..BindingSpec::default()
    };
    spec.resource.object = object.clone();
    for index in 0..50 {
        spec.rendered_objects.push(RenderedObjectRef {
            keep: false,
            object: object.clone(),
            clusters: build_subset(index),
        });
        spec.dependencies.push(BindingDependency {
            clusters: build_subset(index),
            ..BindingDependency::default()
        });
    }
    let mut manifest = build_binding_manifest(&template, &spec);
    assert!(manifest.to_string().len() < 800_000);
    assert_eq!(ResourceBinding::from_object(&manifest).unwrap().spec, spec);

    manifest["spec"]["clusters"] = json!([]);
    manifest["spec"]["requiredOn"] = json!([]);
    assert!(ResourceBinding::from_object(&manifest).is_err());
}

#[test]
fn binding_of_shared_dependency_records_bounded_number_of_dependents() {
    let build_deployment = |index: usize| {
        let pod = json!({"imagePullSecrets": [{"name": "registry"}], "containers": []});
        json!({
            "apiVersion": "apps/v1",
            "kind": "Deployment",
            "metadata": {"name": format!("web-{index}"), "namespace": "shop"},
            "spec": {"template": {"spec": pod}},
        })
    };
    let mut objects: Vec<Value> = (0..300).map(build_deployment).collect();
    objects.extend([
        json!({
            "apiVersion": "cluster.karmada.io/v1alpha1",
            "kind": "Cluster",
            "metadata": {"name": "eu"},
        }),
        json!({
            "apiVersion": "v1",
            "kind": "Secret",
            "metadata": {"name": "registry", "namespace": "shop"},
        }),
        json!({
            "apiVersion": "policy.karmada.io/v1alpha1",
            "kind": "PropagationPolicy",
            "metadata": {"name": "all", "namespace": "shop"},
            "spec": {
                "resourceSelectors": [{"apiVersion": "apps/v1", "kind": "Deployment"}],
                "propagateDeps": true,
                "placement": {},
            },
        }),
    ]);
    let plan_set = plan_all_objects(objects, Timestamp::UNIX_EPOCH);
    let mut templates = plan_set.templates.iter();
    let secret = templates.find(|entry| entry.template.key.kind() == "Secret");
    let spec = secret.unwrap().plan.binding.as_ref().unwrap();
    assert_eq!(spec.required_by.len(), 200);
    assert_eq!(spec.list_target_clusters(), ["eu"]);
}
