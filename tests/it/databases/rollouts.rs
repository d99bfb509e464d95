//! A database under a rollout policy. The members run no pods, so every revision fails in the
//! canary wave.

use serde_json::{Value, json};

use super::*;
use crate::harness::{get_ap_member, get_eu_member, get_us_member, wait_until};

const ROLLOUT_NAME: &str = "books-cluster.apps.kubeblocks.io";

#[track_caller]
fn wait_for_rollout_phase(hub: &TestHub, namespace: &str, phase: &str, cause: &str) {
    let is_expected =
        |status: &Value| status["phase"] == phase && status["message"].to_string().contains(cause);
    hub.wait_for_object("Rollout", namespace, ROLLOUT_NAME, |rollout| {
        is_expected(&rollout["status"])
    });
}

/// Creates `books` on eu and us, and then applies a rollout policy that selects the database.
fn create_gated_database(hub: &TestHub, namespace: &str) -> Value {
    let database = build_database(namespace, "Delete");
    hub.apply_objects(LEDGER_DEFINITION);
    hub.apply_objects(build_propagation_policy(namespace, &["eu", "us"]));
    hub.apply_objects(database.clone());
    wait_until_applied(hub, namespace);
    hub.apply_objects(json!({
        "apiVersion": "pennant.dev/v1alpha1",
        "kind": "ClusterRolloutPolicy",
        "metadata": {"name": "databases"},
        "spec": {
            "resourceSelectors": [{"apiVersion": "apps.kubeblocks.io/v1alpha1", "kind": "Cluster"}],
            "waves": [{"name": "canary", "clusters": {"clusterNames": ["eu"]}}],
            "progressDeadline": "3s",
        },
    }));
    wait_for_rollout_phase(hub, namespace, "Complete", "");
    database
}

#[test]
fn rollout_applies_stable_revision_to_new_member_after_rollback() {
    let hub = TestHub::start_with_members();
    let namespace = &hub.create_namespace("books");
    let mut database = create_gated_database(&hub, namespace);
    database["spec"]["componentSpecs"][0]["resources"]["limits"]["memory"] = "2Gi".into();
    hub.apply_objects(database);
    wait_for_rollout_phase(&hub, namespace, "RolledBack", "wave canary failed");

    hub.apply_objects(build_propagation_policy(namespace, &["eu", "us", "ap"]));
    let stateful_set =
        get_ap_member().wait_for_object("StatefulSet", namespace, "books-main", |_| true);
    assert_eq!(
        stateful_set["spec"]["template"]["spec"]["containers"][0]["resources"]["limits"]["memory"],
        "1Gi"
    );
    assert_ne!(
        read_password(get_ap_member(), namespace),
        read_password(get_eu_member(), namespace)
    );
    assert_eq!(
        hub.get_object("Rollout", namespace, ROLLOUT_NAME).unwrap()["status"]["revision"],
        2
    );
}

#[test]
fn rollout_rolls_back_unless_storage_shrinks_or_major_version_changes() {
    let hub = TestHub::start_with_members();
    let namespace = &hub.create_namespace("books");
    let mut database = create_gated_database(&hub, namespace);
    let wait_for_phase = |phase, cause| wait_for_rollout_phase(&hub, namespace, phase, cause);
    let run_rollout = |verb| hub.run_pennant(&["rollout", verb, "db/books", "-n", namespace]);
    let read_hashes = |member: &TestServer| {
        let object_names = [
            ("ConfigMap", "books-main-config"),
            ("StatefulSet", "books-main"),
        ];
        object_names.map(|(kind, name)| {
            let object = member.get_object(kind, namespace, name).unwrap();
            object["metadata"]["annotations"]["pennant.dev/hash"].clone()
        })
    };
    let initial_hashes = [get_eu_member(), get_us_member()].map(read_hashes);
    let password = read_password(get_eu_member(), namespace);
    let canary_recorder = get_eu_member().record_watch_events("ConfigMap", namespace);

    hub.apply_objects(LEDGER_DEFINITION.replace("timeout = 30", "timeout = 30\n    fsync = never"));
    wait_for_phase("RolledBack", "wave canary failed");
    wait_until("the canary has received the revision", || {
        canary_recorder
            .get_applied_objects()
            .iter()
            .any(|config_map| config_map.to_string().contains("fsync"))
    });
    wait_until("the canary is rolled back", || {
        [get_eu_member(), get_us_member()].map(read_hashes) == initial_hashes
    });
    let diff = run_rollout("diff").expect_success();
    assert!(
        diff.contains("fsync = never") && !diff.contains(&password),
        "{diff}"
    );

    hub.apply_objects(LEDGER_DEFINITION.replace("image: ledger:1}", "image: ledger:2}"));
    wait_for_phase(
        "Halted",
        "across a major version, from ledger:2 to ledger:1",
    );
    assert!(
        run_rollout("undo")
            .expect_failure()
            .contains("major version")
    );

    database["spec"]["componentSpecs"][0]["volumeClaimTemplates"][0]["spec"]["resources"]["requests"]
        ["storage"] = "2Gi".into();
    hub.apply_objects(database);
    wait_for_phase(
        "Halted",
        "the rollback would shrink volume data of StatefulSet",
    );
    assert_ne!(read_hashes(get_eu_member()), initial_hashes[0]);
    assert_eq!(
        (
            read_hashes(get_us_member()),
            read_password(get_eu_member(), namespace)
        ),
        (initial_hashes[1].clone(), password)
    );

    hub.delete_object(DATABASE_KIND, namespace, "books");
    hub.wait_for_deletion("Rollout", namespace, ROLLOUT_NAME);
    get_us_member().wait_for_deletion("StatefulSet", namespace, "books-main");
}
