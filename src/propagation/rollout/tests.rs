//! Rollout tests with real plans, against a model of the hub's storage and of the members.

mod backfill;
mod deletions;
mod groups;
mod large_groups;
mod model;
mod observed_time;
mod property;
mod releases;
mod stored_state;
mod upgrade;

use serde_json::json;

use self::model::{CLUSTERS, RolloutModel, build_deployment, build_secret};
use super::history::MAX_HISTORY_REVISIONS;
use super::{SnapshotDecodeError, decode_snapshot, encode_snapshot};
use crate::api::rollout::{RolloutAction, RolloutPhase, WaveState};

#[test]
fn wave_waits_for_health_soak_approval_and_concurrency_limit() {
    let mut model = RolloutModel::with_converged_workload(json!({}));
    model.apply_object(build_deployment("web", "v2", "settings"));
    model.advance_time(2);
    assert_eq!(model.list_images(), ["v2", "v1", "v1", "v1", "v1"]);
    model.advance_time(25);
    assert_eq!(
        (model.list_images()[1], model.get_status().waves[0].state),
        ("v1", WaveState::Soaking)
    );
    model.run_until(|model| model.list_images()[1] == "v2");
    assert_eq!(model.list_images(), ["v2", "v2", "v1", "v1", "v1"]);
    model.advance_time(3600);
    assert_eq!(model.list_images(), ["v2", "v2", "v2", "v1", "v1"]);
    assert_eq!(model.get_status().message, "wave last waits for approval");
    model.approve_last_wave();
    model.advance_time(10);
    assert_eq!(
        (model.list_images(), model.get_status().phase),
        (["v2"; 5], RolloutPhase::Complete)
    );
}

#[test]
fn failed_revision_rolls_back_or_halts_until_next_edit() {
    for (spec, canary, phase) in [
        (json!({}), "v1", RolloutPhase::RolledBack),
        (json!({"onFailure": "Halt"}), "bad", RolloutPhase::Halted),
    ] {
        let mut model = RolloutModel::with_converged_workload(spec);
        model.apply_object(build_deployment("web", "bad", "settings"));
        model.advance_time(100);
        assert_eq!(
            (model.list_images(), model.get_status().phase),
            ([canary, "v1", "v1", "v1", "v1"], phase)
        );
        assert!(
            model
                .get_status()
                .message
                .ends_with("wave canary failed: not healthy within 1m: a (the pods crash)")
        );
        model.apply_object(build_deployment("web", "v3", "settings"));
        model.finish_rollout();
        assert_eq!(model.list_images(), ["v3"; 5]);
    }
}

#[test]
fn rollout_gates_cluster_label_and_omit_rule_changes() {
    let patch = json!({"operator": "replace", "path": "/spec/template/spec/containers/0/image", "value": "gold"});
    for (mut rule, image) in [
        (json!({"overriders": {"plaintext": [patch]}}), "gold"),
        (json!({"omit": true}), ""),
    ] {
        let mut model = RolloutModel::with_converged_workload(json!({}));
        rule["targetCluster"] = json!({"labelSelector": {"matchLabels": {"tier": "gold"}}});
        model.apply_override_policy("Deployment", json!([rule]));
        let metadata = json!({"name": "e", "labels": {"tier": "gold"}});
        model.apply_object(json!({"apiVersion": "cluster.karmada.io/v1alpha1", "kind": "Cluster", "metadata": metadata}));
        model.advance_time(5);
        assert_eq!(
            (model.list_images(), model.get_status().waves[2].state),
            (["v1"; 5], WaveState::AwaitingApproval)
        );
        model.finish_rollout();
        assert_eq!(
            (model.list_images()[4], model.get_status().phase),
            (image, RolloutPhase::Complete)
        );
        model.request_action(RolloutAction::Undo, 1);
        model.advance_time(5);
        assert_eq!(model.get_web_version("e"), ("v1".into(), "s1".into()));
    }
}

#[test]
fn first_revision_halts_on_failure_without_fallback() {
    let mut model = RolloutModel::new(json!({}));
    model.apply_object(build_secret("settings", "s1"));
    model.apply_object(build_deployment("web", "bad", "settings"));
    model.advance_time(100);
    assert_eq!(
        (model.list_images(), model.get_status().phase),
        (["bad", "", "", "", ""], RolloutPhase::Halted)
    );
    assert_eq!(model.list_member_objects("b").len(), 0);
}

#[test]
fn wave_tolerates_max_failures_and_waits_for_maintenance_window() {
    let window = json!({"start": "02:00", "end": "03:00", "timeZone": "UTC"});
    let first_wave =
        json!({"name": "first", "clusters": {"clusterNames": ["a", "b"]}, "maxFailures": "50%"});
    let mut model = RolloutModel::with_converged_workload(
        json!({"waves": [first_wave, {"name": "night", "windows": [window]}]}),
    );
    model.unreachable_clusters.insert("a");
    model.apply_object(build_deployment("web", "v2", "settings"));
    model.advance_time(3600);
    assert_eq!(model.list_images(), ["v1", "v2", "v1", "v1", "v1"]);
    assert_eq!(
        model.get_status().message,
        "wave night waits for its window, which opens at 1970-01-01T02:00:00Z"
    );
    model.advance_time(3600);
    assert_eq!(
        (model.list_images(), model.get_status().phase),
        (["v1", "v2", "v2", "v2", "v2"], RolloutPhase::Complete)
    );
}

#[test]
fn rollout_retains_renamed_secret_until_unreferenced() {
    let mut model = RolloutModel::with_converged_workload(json!({}));
    model.apply_object(build_secret("settings-2", "bad"));
    model.apply_object(build_deployment("web", "v1", "settings-2"));
    model.delete_object(&build_secret("settings", ""));
    model.restart_hub();
    model.advance_time(100);
    assert_eq!(model.get_status().phase, RolloutPhase::RolledBack);
    assert_eq!(
        CLUSTERS.map(|name| model.get_web_version(name).1),
        ["s1"; 5]
    );
    assert_eq!(
        model.list_member_objects("b"),
        ["Secret shop/settings", "Deployment shop/web"]
    );

    model.apply_object(build_secret("settings-2", "s2"));
    model.finish_rollout();
    assert_eq!(
        CLUSTERS.map(|name| model.get_web_version(name).1),
        ["s2"; 5]
    );
    assert_eq!(
        model.list_member_objects("b"),
        ["Secret shop/settings-2", "Deployment shop/web"]
    );
    model.request_action(RolloutAction::Undo, 1);
    model.advance_time(1);
    assert_eq!(
        model.get_status().request_error,
        "revision 1 requires Secret shop/settings, which was deleted"
    );
}

#[test]
fn new_cluster_gets_stable_revision_without_retrying_failed_revision() {
    let mut model = RolloutModel::new(json!({}));
    model.set_placement(&CLUSTERS[..4], None);
    model.apply_object(build_secret("settings", "s1"));
    model.apply_object(build_deployment("web", "v1", "settings"));
    model.finish_rollout();
    model.apply_object(build_deployment("web", "bad", "settings"));
    model.advance_time(100);
    model.set_placement(&CLUSTERS, None);
    model.advance_time(5);
    assert_eq!(
        (model.list_images(), model.get_web_version("e").1.as_str()),
        (["v1"; 5], "s1")
    );
    assert_eq!(
        (model.get_status().revision, model.get_status().phase),
        (2, RolloutPhase::RolledBack)
    );
}

#[test]
fn standby_cluster_gets_stable_revision_after_rollback() {
    let mut model = RolloutModel::new(json!({}));
    model.set_placement(&["a"], None);
    model.apply_object(build_secret("settings", "s1"));
    model.apply_object(build_deployment("web", "v1", "settings"));
    model.finish_rollout();
    model.apply_object(build_deployment("web", "bad", "settings"));
    model.advance_time(100);
    model.set_placement(&["b"], None);
    model.advance_time(5);
    assert_eq!(
        (model.list_images(), model.get_web_version("b").1.as_str()),
        (["", "v1", "", "", ""], "s1")
    );
}

#[test]
fn new_revision_excludes_failed_manifest_for_suspended_cluster() {
    let mut model = RolloutModel::with_converged_workload(json!({}));
    model.apply_object(build_deployment("web", "bad", "settings"));
    model.advance_time(100);
    model.suspend_cluster("e");
    model.apply_object(build_deployment("web", "v3", "settings"));
    model.finish_rollout();
    assert_eq!(
        (model.list_images(), model.get_status().phase),
        (["v3", "v3", "v3", "v3", "v1"], RolloutPhase::Complete)
    );
}

#[test]
fn rollout_continues_after_root_template_deletion() {
    let mut model = RolloutModel::with_converged_workload(json!({}));
    model.apply_object(build_deployment("zoo", "v1", "settings"));
    model.finish_rollout();
    model.apply_object(build_secret("settings", "s2"));
    model.advance_time(10);
    model.delete_object(&build_deployment("web", "", ""));
    model.advance_time(15);
    assert_eq!(
        [
            model.get_workload_version("zoo", "a").1,
            model.get_workload_version("zoo", "b").1
        ],
        ["s2", "s1"]
    );
    model.finish_rollout();
    assert_eq!(
        (
            model.get_workload_version("zoo", "e").1.as_str(),
            model.stored_rollouts.len()
        ),
        ("s2", 1)
    );
}

#[test]
fn canary_fails_after_max_deadline_extensions() {
    let mut model = RolloutModel::with_converged_workload(json!({}));
    model.apply_object(build_deployment("web", "v2", "settings"));
    for _ in 0..6 {
        model.advance_time(20);
        model.unreachable_clusters.insert("a");
        model.advance_time(10);
        model.unreachable_clusters.clear();
    }
    model.advance_time(5);
    assert_eq!(
        (model.list_images(), model.get_status().phase),
        (["v1"; 5], RolloutPhase::RolledBack)
    );
}

#[test]
fn canary_wave_fails_when_its_clusters_are_descheduled() {
    let mut model = RolloutModel::with_converged_workload(json!({}));
    model.apply_object(build_deployment("web", "bad", "settings"));
    model.advance_time(5);
    model.set_placement(&CLUSTERS[1..], None);
    model.advance_time(5);
    assert_eq!(
        (model.list_images(), model.get_status().phase),
        (["", "v1", "v1", "v1", "v1"], RolloutPhase::RolledBack)
    );
}

#[test]
fn rollout_gates_replica_total_but_not_distribution() {
    let mut model = RolloutModel::new(json!({}));
    let build_scaled_deployment = |image, replicas: i64| {
        let mut object = build_deployment("web", image, "settings");
        object["spec"]["replicas"] = replicas.into();
        object
    };
    model.set_placement(&CLUSTERS[..3], Some("Divided"));
    model.apply_object(build_secret("settings", "s1"));
    model.apply_object(build_scaled_deployment("v1", 6));
    model.finish_rollout();
    model.apply_object(build_scaled_deployment("bad", 6));
    model.advance_time(100);
    model.set_placement(&CLUSTERS[..2], Some("Divided"));
    model.advance_time(5);
    assert_eq!(
        (
            model.list_replicas(),
            model.list_images()[0],
            model.get_status().revision
        ),
        ([3, 3, 0, 0, 0], "v1", 2)
    );
    model.apply_object(build_scaled_deployment("v1", 10));
    model.advance_time(5);
    model.restart_hub();
    assert_eq!(model.list_replicas(), [5, 3, 0, 0, 0]);
}

#[test]
fn rollouts_merge_when_workloads_share_secret() {
    let mut model = RolloutModel::with_converged_workload(json!({}));
    model.apply_object(build_secret("own", "s1"));
    model.apply_object(build_deployment("api", "v1", "own"));
    model.finish_rollout();
    model.apply_object(build_deployment("api", "bad", "own"));
    model.advance_time(100);
    model.apply_object(build_deployment("web", "v2", "settings"));
    model.finish_rollout();
    assert_eq!(
        (model.list_images(), model.stored_rollouts.len()),
        (["v2"; 5], 2)
    );

    model.apply_object(build_deployment("api", "v2", "settings"));
    model.advance_time(5);
    assert_eq!(model.stored_rollouts.len(), 1);
    assert_eq!(
        [
            model.get_workload_version("api", "a").0,
            model.get_workload_version("api", "b").0
        ],
        ["v2", "v1"]
    );
    model.finish_rollout();
    assert_eq!(
        model.get_workload_version("api", "e"),
        ("v2".into(), "s1".into())
    );
}

#[test]
fn invalid_policy_blocks_rollout_until_policy_deletion() {
    let mut model = RolloutModel::with_converged_workload(json!({}));
    let policy = model.apply_rollout_policy(json!({"progressDeadline": "soon"}));
    model.apply_object(build_deployment("web", "v2", "settings"));
    model.advance_time(100);
    assert_eq!(model.list_images(), ["v1"; 5]);
    model.delete_object(&policy);
    model.advance_time(3);
    assert_eq!(model.list_images(), ["v1"; 5]);
    model.advance_time(5);
    assert_eq!(
        (
            model.list_images(),
            model.stored_rollouts.len(),
            model.snapshot_secrets.len()
        ),
        (["v2"; 5], 0, 0)
    );
}

#[test]
fn history_is_bounded_and_deduplicates_snapshots() {
    let mut model = RolloutModel::with_converged_workload(json!({}));
    for version_index in 2..16 {
        model.apply_object(build_deployment(
            "web",
            &format!("v{version_index}"),
            "settings",
        ));
        model.finish_rollout();
    }
    assert_eq!(
        (
            model.get_status().history.len(),
            model.snapshot_secrets.len()
        ),
        (MAX_HISTORY_REVISIONS, MAX_HISTORY_REVISIONS + 1)
    );
    model.request_action(RolloutAction::Undo, 9);
    model.advance_time(1);
    assert_eq!(model.list_images(), ["v9"; 5]);
}

#[test]
fn archive_stores_cluster_variants_as_patches() {
    let mut model = RolloutModel::with_converged_workload(json!({}));
    let size = 600_000;
    let label =
        json!({"labelsOverrider": [{"operator": "add", "value": {"at": "${cluster.name}"}}]});
    model.apply_override_policy("Secret", json!([{"variables": true, "overriders": label}]));
    model.apply_object(build_secret("settings", &"x".repeat(size)));
    model.advance_time(2);
    let chunks = model
        .snapshot_secrets
        .values()
        .max_by_key(|chunks| chunks.len())
        .unwrap();
    assert_eq!(chunks.len(), 2);
    let snapshot = decode_snapshot(chunks).unwrap();
    assert_eq!(snapshot, *model.store.snapshot_cache.0[&snapshot.id]);
    assert_eq!(
        (encode_snapshot(&snapshot), decode_snapshot(&chunks[..1])),
        (chunks.clone(), Err(SnapshotDecodeError::MissingChunk))
    );
}
