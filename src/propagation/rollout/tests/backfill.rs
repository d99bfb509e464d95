//! Clusters that are selected after the stable revision was stored, and have their own overrides.

use serde_json::{Value, json};

use super::model::{CLUSTERS, RolloutModel, build_deployment, build_secret};
use crate::api::rollout::{ClusterRolloutState, ClusterRolloutStatus, RolloutAction, RolloutPhase};

const IMAGE_PATH: &str = "/spec/template/spec/containers/0/image";

fn build_rule(clusters: &[&str], overriders: &Value) -> Value {
    json!({"targetCluster": {"clusterNames": clusters}, "overriders": overriders})
}

fn build_replace_rule(clusters: &[&str], path: &str, value: &str) -> Value {
    build_rule(
        clusters,
        &json!({"plaintext": [{"operator": "replace", "path": path, "value": value}]}),
    )
}

fn build_registry_rule() -> Value {
    build_rule(
        &["e"],
        &json!({"imageOverrider": [{"component": "Registry", "operator": "replace", "value": "mirror.example"}]}),
    )
}

fn build_label_rule() -> Value {
    build_rule(
        &["e"],
        &json!({"labelsOverrider": [{"operator": "add", "value": {"at": "e"}}]}),
    )
}

/// A model in which the rollout of `v1` has completed on `clusters`.
fn build_deployed_model(
    policy_spec: Value,
    clusters: &[&str],
    scheduling: Option<&str>,
) -> RolloutModel {
    let mut model = RolloutModel::new(policy_spec);
    model.set_placement(clusters, scheduling);
    model.apply_object(build_secret("settings", "s1"));
    model.apply_object(build_deployment("web", "v1", "settings"));
    model.finish_rollout();
    model
}

fn get_cluster_status(model: &RolloutModel, cluster: &str) -> ClusterRolloutStatus {
    model
        .get_status()
        .iter_cluster_statuses()
        .find(|(name, _)| *name == cluster)
        .unwrap()
        .1
        .clone()
}

#[test]
fn backfill_renders_stable_template_with_cluster_overrides_after_rollback() {
    for (initial_clusters, final_clusters, scheduling, images) in [
        (
            &CLUSTERS[..4],
            &CLUSTERS[..],
            None,
            ["v1", "v1", "v1", "v1", "mirror.example/v1"],
        ),
        (&["a"], &["e"], None, ["", "", "", "", "mirror.example/v1"]),
        (
            &["a"],
            &["e"],
            Some("Divided"),
            ["", "", "", "", "mirror.example/v1"],
        ),
    ] {
        let mut model = build_deployed_model(json!({}), initial_clusters, scheduling);
        model.apply_override_policy("Deployment", json!([build_registry_rule()]));
        model.apply_object(build_deployment("web", "bad", "settings"));
        model.advance_time(100);
        model.restart_hub();
        model.set_placement(final_clusters, scheduling);
        model.advance_time(5);
        assert_eq!(
            (
                model.list_images(),
                model.list_replicas()[4],
                model.get_web_version("e").1.as_str()
            ),
            (images, 1, "s1")
        );
        assert_eq!(
            (model.get_status().revision, model.get_status().phase),
            (2, RolloutPhase::RolledBack)
        );

        // The backfill is stored, so the next edit waits for that cluster's wave too.
        model.apply_override_policy(
            "Deployment",
            json!([build_replace_rule(&["e"], IMAGE_PATH, "v3")]),
        );
        model.restart_hub();
        model.advance_time(5);
        assert_eq!(model.list_images()[4], "mirror.example/v1");
    }
}

#[test]
fn backfill_uses_last_source_that_rendered() {
    for failing_clusters in [&["a", "b"][..], &["b"]] {
        let mut model = RolloutModel::new(json!({}));
        let remove_label =
            json!({"plaintext": [{"operator": "remove", "path": "/metadata/labels/draft"}]});
        let rules = [
            build_rule(failing_clusters, &remove_label),
            build_rule(&["a"], &json!({"merge": {"metadata": {"labels": null}}})),
            build_registry_rule(),
        ];
        model.apply_override_policy("Deployment", json!(rules));
        model.set_placement(&["a", "b"], None);
        model.apply_object(build_secret("settings", "s1"));
        let build_version = |image, labels: Value| {
            let mut deployment = build_deployment("web", image, "settings");
            deployment["metadata"]["labels"] = labels;
            deployment
        };
        model.apply_object(build_version("v1", json!({"draft": "1"})));
        model.finish_rollout();

        // The override fails without its label, so this edit starts no revision.
        model.apply_object(build_version("v1", json!({"other": "1"})));
        model.advance_time(10);
        model.apply_object(build_version("bad", json!({"draft": "1"})));
        model.advance_time(100);
        assert_eq!(model.get_status().phase, RolloutPhase::RolledBack);
        model.set_placement(&["a", "b", "e"], None);
        model.advance_time(5);
        assert_eq!(
            model.list_images(),
            ["v1", "v1", "", "", "mirror.example/v1"]
        );
    }
}

#[test]
fn undo_backfills_revision_that_predates_cluster() {
    let mut model = build_deployed_model(json!({}), &["a"], None);
    model.apply_override_policy("Deployment", json!([build_registry_rule()]));
    model.apply_object(build_deployment("web", "v2", "settings"));
    model.finish_rollout();
    model.set_placement(&["a", "e"], None);
    model.advance_time(5);
    assert_eq!(model.list_images(), ["v2", "", "", "", "mirror.example/v2"]);
    model.request_action(RolloutAction::Undo, 1);
    model.advance_time(10);
    assert_eq!(model.list_images(), ["v1", "", "", "", "mirror.example/v1"]);
    assert_eq!(
        get_cluster_status(&model, "e").state,
        ClusterRolloutState::RolledBack
    );
}

#[test]
fn backfill_waits_and_retains_last_member_object_after_override_failure() {
    let failures = [
        ("Deployment", build_replace_rule(&["a"], IMAGE_PATH, "bad")),
        ("Secret", build_replace_rule(&["a"], "/data/value", "YmFk")),
    ];
    for (kind, failure) in failures {
        for is_evicted in [false, true] {
            let mut model = build_deployed_model(json!({}), &["a"], None);
            model.apply_override_policy(kind, json!([failure, build_label_rule()]));
            model.advance_time(100);
            assert_eq!(model.get_status().phase, RolloutPhase::RolledBack);
            if is_evicted {
                model.evict_with_direct_purge("a", "e");
            } else {
                model.set_placement(&["e"], None);
            }
            model.advance_time(100);
            assert_eq!(
                model.get_web_version("a"),
                ("v1".into(), "s1".into()),
                "{kind}, {is_evicted}"
            );
            assert_eq!(model.get_web_version("e").1, "");

            model.apply_override_policy(kind, json!([build_label_rule()]));
            model.advance_time(5);
            assert_eq!(
                (
                    model.list_member_objects("a").len(),
                    model.get_web_version("e")
                ),
                (0, ("v1".into(), "s1".into()))
            );
        }
    }
}

#[test]
fn backfill_skips_override_that_failed_on_unjoined_cluster() {
    let mut model = build_deployed_model(json!({}), &["a", "b"], None);
    model.apply_override_policy(
        "Deployment",
        json!([build_replace_rule(&["a", "e"], IMAGE_PATH, "bad")]),
    );
    model.advance_time(100);
    assert_eq!(model.get_status().phase, RolloutPhase::RolledBack);
    model.unjoin_cluster("a");
    model.set_placement(&["b", "e"], None);
    model.advance_time(100);
    assert_eq!(model.list_images()[1..], ["v1", "", "", ""]);
}

#[test]
fn eviction_waits_when_replacement_override_fails() {
    let mut model = RolloutModel::with_no_rollout_policy();
    model.set_placement(&["a"], None);
    model.apply_override_policy(
        "Deployment",
        json!([build_replace_rule(&["e"], "/spec/missing", "x")]),
    );
    model.apply_object(build_deployment("web", "v1", "settings"));
    model.evict_with_direct_purge("a", "e");
    model.advance_time(100);
    assert_eq!(model.list_images(), ["v1", "", "", "", ""]);
    model.apply_override_policy("Deployment", json!([build_label_rule()]));
    assert_eq!(model.list_images(), ["", "", "", "", "v1"]);
}

#[test]
fn rollback_backfills_new_cluster_or_reports_missing_manifest() {
    let build_failed_model = |edit: &dyn Fn(&mut RolloutModel)| {
        let policy_spec =
            json!({"waves": [{"name": "canary", "clusters": {"clusterNames": ["a", "e"]}}]});
        let mut model = build_deployed_model(policy_spec, &["a"], None);
        model.apply_override_policy("Deployment", json!([build_label_rule()]));
        edit(&mut model);
        model.advance_time(5);
        model.set_placement(&["a", "e"], None);
        model.advance_time(5);
        assert_eq!(model.list_images(), ["bad", "", "", "", "bad"]);
        model.advance_time(100);
        assert_eq!(model.get_status().phase, RolloutPhase::RolledBack);
        model
    };
    let model =
        build_failed_model(&|model| model.apply_object(build_deployment("web", "bad", "settings")));
    assert_eq!(
        (model.list_images(), get_cluster_status(&model, "e").state),
        (["v1", "", "", "", "v1"], ClusterRolloutState::RolledBack)
    );

    let mut model = build_failed_model(&|model| {
        model.apply_override_policy(
            "Deployment",
            json!([
                build_replace_rule(&CLUSTERS, IMAGE_PATH, "bad"),
                build_label_rule()
            ]),
        )
    });
    let ClusterRolloutStatus {
        state,
        revision,
        message,
        ..
    } = get_cluster_status(&model, "e");
    assert_eq!(
        (model.list_images(), state, revision),
        (["v1", "", "", "", "bad"], ClusterRolloutState::Failed, 2)
    );
    assert_eq!(
        message,
        "revision 1 has no manifest for this cluster, which stays on revision 2"
    );
    model.set_placement(&["e"], None);
    model.advance_time(5);
    assert_eq!(model.list_images()[0], "v1");
    model.apply_override_policy("Deployment", json!([build_label_rule()]));
    model.finish_rollout();
    assert_eq!(
        (model.list_images(), model.get_status().phase),
        (["", "", "", "", "v1"], RolloutPhase::Complete)
    );
}
