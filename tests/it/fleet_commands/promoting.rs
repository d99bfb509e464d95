//! `promote`.

use pennant::api::labels;
use pennant::api::object::ObjectExt;
use serde_json::{Value, json};

use super::{assert_contains_all, load_quickstart};
use crate::harness::{
    IntoManifests, TestHub, assert_stays_true, generate_unique_name, get_eu_member, get_us_member,
};

#[test]
fn promote_adopts_member_objects_without_overwriting() {
    let hub = TestHub::start_with_members();
    let namespace = generate_unique_name("legacy");
    let mut unmanaged_objects = load_quickstart(&namespace).into_objects();
    unmanaged_objects.retain(|object| !object.api_version().contains("karmada"));
    get_eu_member().apply_objects(unmanaged_objects);
    let before = ["Deployment", "Service"]
        .map(|kind| get_eu_member().get_object(kind, &namespace, "web").unwrap());
    let promote = |arguments: &[&str]| {
        hub.run_pennant(&[&["promote", "-n", &namespace, "-C", "eu"], arguments].concat())
    };

    let printed = promote(&["deploy", "web", "-d", "-o", "yaml"])
        .expect_success()
        .into_objects();
    let kinds: Vec<_> = printed.iter().map(ObjectExt::kind).collect();
    assert_eq!(
        kinds,
        ["Namespace", "Deployment", "ConfigMap", "PropagationPolicy"]
    );
    assert!(printed[1].get_metadata_field("uid").is_empty() && printed[1]["status"].is_null());
    assert_contains_all(
        &promote(&["deploy/web", "--dry-run"]).expect_success(),
        &["deployment.apps/web created (dry run)"],
    );
    assert_contains_all(
        &promote(&["deploy/typo"]).expect_failure(),
        &["eu has no Deployment \"typo\""],
    );
    assert!(hub.get_object("Namespace", "", &namespace).is_none());

    hub.apply_objects(
        json!({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": namespace}}),
    );
    hub.apply_objects(json!({
        "apiVersion": "v1",
        "kind": "ConfigMap",
        "metadata": {"name": "settings", "namespace": namespace},
    }));
    assert_contains_all(
        &promote(&["deploy/web", "-d"]).expect_failure(),
        &["already has ConfigMap", "nothing was promoted"],
    );
    hub.delete_object("ConfigMap", &namespace, "settings");

    let apply_broad_policy = |priority: u8| {
        let selectors = json!([{"apiVersion": "apps/v1", "kind": "Deployment"}]);
        let spec = json!({"priority": priority, "resourceSelectors": selectors, "placement": {}});
        let metadata = json!({"name": "broad", "namespace": namespace});
        hub.apply_objects(json!({
            "apiVersion": "policy.karmada.io/v1alpha1",
            "kind": "PropagationPolicy",
            "metadata": metadata,
            "spec": spec,
        }));
    };
    apply_broad_policy(5);
    assert_contains_all(
        &promote(&["deploy/web"]).expect_failure(),
        &["/broad would claim"],
    );
    apply_broad_policy(0);
    promote(&["deploy/web", "-d"]).expect_success();
    promote(&["svc/web", "--policy-name", "front"]).expect_success();
    let is_managed = |member_object: &Value| member_object.get_label(labels::HUB).is_some();
    for before in &before {
        let after = get_eu_member().wait_for_object(before.kind(), &namespace, "web", is_managed);
        assert_eq!(
            (after.get_metadata_field("uid"), &after["spec"]),
            (before.get_metadata_field("uid"), &before["spec"])
        );
    }
    assert_eq!(
        get_eu_member().wait_for_object("ConfigMap", &namespace, "settings", is_managed)["data"]["CURRENCY"],
        "USD"
    );
    assert!(
        hub.get_object("PropagationPolicy", &namespace, "front")
            .is_some()
    );
    assert_stays_true(
        "the broad policy does not propagate the Deployment to us",
        || {
            get_us_member()
                .get_object("Deployment", &namespace, "web")
                .is_none()
        },
    );
    assert_contains_all(
        &promote(&["deploy/web"]).expect_failure(),
        &["already manages"],
    );
    hub.patch_object(
        "Deployment",
        &namespace,
        "web",
        json!({"spec": {"replicas": 7}}),
    );
    get_eu_member().wait_for_object("Deployment", &namespace, "web", |web| {
        web["spec"]["replicas"] == 7
    });
}
