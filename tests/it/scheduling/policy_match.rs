//! Tests of policy matching, activation, suspension and dependency propagation.

use super::*;
use crate::harness::{assert_stays_true, get_eu_member, get_us_member};

#[test]
fn policy_match_persists_until_preempted_by_higher_priority() {
    let fixture = SchedulingFixture::with_shared_hub();
    let config_map = fixture.apply_object("v1/ConfigMap", "settings", "");
    fixture.apply_propagation_policy("first", &[&config_map], EU_PLACEMENT);
    fixture.wait_for_distribution(&config_map, "eu");
    fixture.apply_propagation_policy(
        "second",
        &[&config_map],
        &format!("{US_PLACEMENT}, priority: 9"),
    );
    assert_stays_true("the first policy remains matched", || {
        fixture.format_distribution(&config_map) == "eu"
    });
    fixture.apply_propagation_policy(
        "second",
        &[&config_map],
        &format!("{US_PLACEMENT}, priority: 9, preemption: Always"),
    );
    fixture.wait_for_distribution(&config_map, "us");
}

#[test]
fn lazy_policy_activates_on_next_template_update() {
    let fixture = SchedulingFixture::with_shared_hub();
    let old = fixture.apply_deployment("old", "spec: {replicas: 2}");
    let new = fixture.build_workload("Deployment", "new", "spec: {replicas: 2}");
    fixture.apply_propagation_policy(
        "lazy",
        &[&old, &new],
        &format!("{EU_PLACEMENT}, activationPreference: Lazy"),
    );
    fixture.hub.apply_objects(&new);
    fixture.wait_for_distribution(&new, "eu=2");
    // The status write that this causes does not count as a template update.
    fixture.apply_propagation_policy(
        "lazy",
        &[&old, &new],
        &format!("{US_PLACEMENT}, activationPreference: Lazy"),
    );
    assert!(
        fixture
            .wait_for_sync_state(&new, "eu", SyncState::Suspended)
            .contains("has activationPreference: Lazy")
    );
    fixture.write_deployment_status(get_eu_member(), &new, PodReadiness::Ready);
    fixture.wait_for_field(fixture.hub, &new, "/status/readyReplicas", 2);
    assert_stays_true("the target clusters are unchanged", || {
        fixture.format_distribution(&new) == "eu=2" && fixture.format_distribution(&old).is_empty()
    });
    for template in [old, new] {
        fixture.apply_deployment(template.name(), "spec: {replicas: 3}");
        fixture.wait_for_distribution(&template, "us=3");
    }
}

#[test]
fn suspension_defers_updates_and_deletions() {
    let fixture = SchedulingFixture::with_shared_hub();
    let config_map = fixture.apply_object("v1/ConfigMap", "settings", "data: {mode: old}");
    fixture.apply_propagation_policy("p", &[&config_map], EU_US_PLACEMENT);
    fixture.wait_for_distribution(&config_map, "eu us");
    fixture.apply_propagation_policy(
        "p",
        &[&config_map],
        &format!(
            "{EU_US_PLACEMENT}, suspension: {{dispatchingOnClusters: {{clusterNames: [us]}}}}"
        ),
    );
    assert!(
        fixture
            .wait_for_sync_state(&config_map, "us", SyncState::Suspended)
            .contains("suspended by")
    );
    fixture.apply_object("v1/ConfigMap", "settings", "data: {mode: new}");
    fixture.wait_for_field(get_eu_member(), &config_map, "/data/mode", "new");
    fixture
        .hub
        .delete_object("ConfigMap", &fixture.namespace, "settings");
    fixture.wait_for_distribution(&config_map, "us");
    assert_stays_true("the ConfigMap on us is unchanged", || {
        fixture
            .get_member_object(get_us_member(), &config_map)
            .is_some_and(|live| live["data"]["mode"] == "old")
    });
    assert!(
        fixture
            .run_pennant("wait cm/settings --for deleted --timeout 5s")
            .expect_failure()
            .contains("timed out after 5s")
    );
    fixture.apply_propagation_policy("p", &[&config_map], EU_US_PLACEMENT);
    fixture
        .run_pennant("wait cm/settings --for deleted")
        .expect_success();
    assert_eq!(fixture.format_distribution(&config_map), "");
}

#[test]
fn deletion_respects_protection_label_and_preserve_resources() {
    let fixture = SchedulingFixture::with_shared_hub();
    let config_map = fixture.apply_object(
        "v1/ConfigMap",
        "settings",
        "metadata: {labels: {resourcetemplate.karmada.io/deletion-protected: Always}}",
    );
    fixture.apply_propagation_policy(
        "p",
        &[&config_map],
        &format!("{EU_PLACEMENT}, preserveResourcesOnDeletion: true"),
    );
    fixture.wait_for_distribution(&config_map, "eu");
    // The API server loads an admission policy asynchronously.
    wait_until("the deletion is rejected", || {
        fixture
            .run_kubectl("delete cm settings --dry-run=server")
            .exit_code
            == 1
    });
    assert!(
        fixture
            .run_kubectl("delete cm settings")
            .expect_failure()
            .contains("protected from deletion; first remove its label")
    );
    fixture.apply_object("v1/ConfigMap", "settings", "");
    fixture.run_kubectl("delete cm settings").expect_success();
    let released = fixture.wait_for_field(
        get_eu_member(),
        &config_map,
        "/metadata/labels/pennant.dev~1hub",
        Value::Null,
    );
    assert_eq!(released.get_annotation("pennant.dev/hash"), None);
    wait_until("the binding is deleted", || {
        fixture.get_binding(&config_map).is_none()
    });
    assert_eq!(fixture.format_distribution(&config_map), "eu");
}

#[test]
fn dependencies_apply_before_workload_including_overridden_references() {
    let fixture = SchedulingFixture::with_shared_hub();
    let config_map = fixture.apply_object("v1/ConfigMap", "settings", "");
    let secret = fixture.apply_object("v1/Secret", "us-key", "");
    let pull_secret_patch =
        "{path: /spec/template/spec/imagePullSecrets, operator: add, value: [{name: us-key}]}";
    fixture.apply_override_policy(&format!(
        "{{targetCluster: {{clusterNames: [us]}}, overriders: {{plaintext: [{pull_secret_patch}]}}}}"
    ));
    let deployment = fixture.apply_deployment(
        "web",
        "spec: {template: {spec: {volumes: [{name: v, configMap: {name: settings}}]}}}",
    );
    fixture.apply_propagation_policy(
        "p",
        &[&deployment],
        &format!("{EU_US_PLACEMENT}, propagateDeps: true"),
    );
    fixture.wait_for_distribution(&deployment, "eu=1 us=1");
    assert_eq!(
        [
            fixture.format_distribution(&config_map),
            fixture.format_distribution(&secret)
        ],
        ["eu us", "us"]
    );
    // A member has one etcd, so its resourceVersions are ordered across kinds.
    let get_resource_version = |object| {
        fixture
            .get_member_object(get_us_member(), object)
            .unwrap()
            .get_metadata_field("resourceVersion")
            .parse::<u64>()
            .unwrap()
    };
    assert!(
        get_resource_version(&config_map) < get_resource_version(&deployment)
            && get_resource_version(&secret) < get_resource_version(&deployment)
    );

    fixture.apply_object("v1/ConfigMap", "settings", "data: {mode: new}");
    fixture.wait_for_field(get_eu_member(), &config_map, "/data/mode", "new");
    fixture.apply_propagation_policy(
        "p",
        &[&deployment],
        &format!("{EU_PLACEMENT}, propagateDeps: true"),
    );
    fixture.wait_for_distribution(&config_map, "eu");
    fixture.wait_for_distribution(&secret, "");
}
