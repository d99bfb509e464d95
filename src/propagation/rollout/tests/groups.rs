//! Rollouts under `grouping: Policy`.

use serde_json::{Value, json};

use super::model::{CLUSTERS, RolloutModel, build_deployment, build_secret};
use crate::api::rollout::{RolloutAction, RolloutPhase};

fn get_images(model: &RolloutModel, cluster: &str) -> [String; 2] {
    ["web", "api"].map(|name| model.get_workload_version(name, cluster).0)
}

/// A model with the independent workloads `web` and `api` on v1, under the default grouping.
fn build_release_model() -> RolloutModel {
    let mut model = RolloutModel::with_converged_workload(json!({}));
    model.apply_object(build_secret("own", "s1"));
    model.apply_object(build_deployment("api", "v1", "own"));
    model.finish_rollout();
    model
}

fn build_job(uid: &str, image: &str) -> Value {
    let mut job = build_deployment("migration", image, "settings");
    json_patch::merge(
        &mut job,
        &json!({"apiVersion": "batch/v1", "kind": "Job", "metadata": {"uid": uid}}),
    );
    job
}

#[test]
fn policy_group_rolls_back_when_one_workload_fails() {
    let mut model = build_release_model();
    model.apply_rollout_policy(json!({"grouping": "Policy"}));
    model.advance_time(20);
    assert_eq!(
        (
            model.get_only_status().revision,
            model.get_only_status().phase
        ),
        (1, RolloutPhase::Complete)
    );

    model.apply_object(build_deployment("web", "v2", "settings"));
    model.advance_time(4);
    assert_eq!(model.list_images(), ["v1"; 5]);
    model.apply_object(build_deployment("api", "bad", "own"));
    model.advance_time(10);
    assert_eq!(
        [get_images(&model, "a"), get_images(&model, "b")],
        [["v2", "bad"], ["v1", "v1"]]
    );
    model.restart_hub();
    model.advance_time(100);
    assert_eq!(
        CLUSTERS.map(|name| get_images(&model, name)),
        [["v1", "v1"]; 5]
    );

    // Splitting the group releases no revision before its wave.
    model.apply_rollout_policy(json!({}));
    model.advance_time(20);
    assert_eq!(
        (model.stored_rollouts.len(), get_images(&model, "b")),
        (2, ["v1", "v1"].map(String::from))
    );
}

#[test]
fn cluster_policy_groups_namespaces_into_one_rollout() {
    let mut model = RolloutModel::with_no_rollout_policy();
    let build_role = |verb: &str| {
        let metadata = json!({"name": "web"});
        json!({"apiVersion": "rbac.authorization.k8s.io/v1", "kind": "ClusterRole", "metadata": metadata, "verb": verb})
    };
    let build_settings = |value: &str| {
        let mut settings = build_secret("settings", value);
        settings["metadata"]["namespace"] = "other".into();
        settings
    };
    let build_policy = |api_version: &str, kind: &str, mut spec: Value| {
        spec["resourceSelectors"] = json!([{"apiVersion": "*", "kind": "*"}]);
        json!({"apiVersion": api_version, "kind": kind, "metadata": {"name": "all"}, "spec": spec})
    };
    let apply_release = |model: &mut RolloutModel, image: &str| {
        let objects = [
            build_role(image),
            build_settings(image),
            build_deployment("web", image, "settings"),
        ];
        for object in objects {
            model.apply_object(object);
        }
    };
    let count_objects_with = |model: &RolloutModel, image: &str| {
        let has_object =
            |cluster, object: Value| *model.get_member_object(cluster, &object) == object;
        CLUSTERS.map(|name| {
            usize::from(has_object(name, build_role(image)))
                + usize::from(has_object(name, build_settings(image)))
        })
    };
    model.apply_object(build_policy(
        "policy.karmada.io/v1alpha1",
        "ClusterPropagationPolicy",
        json!({"placement": {}}),
    ));
    model.apply_object(build_secret("settings", "s1"));
    apply_release(&mut model, "v1");
    let waves = json!([{"name": "canary", "clusters": {"clusterNames": ["a"]}}]);
    let spec = json!({"grouping": "Policy", "progressDeadline": "1m", "waves": waves});
    model.apply_object(build_policy(
        "pennant.dev/v1alpha1",
        "ClusterRolloutPolicy",
        spec,
    ));
    model.advance_time(20);
    let mut names: Vec<_> = model
        .get_only_status()
        .objects
        .iter()
        .map(|object| object.name.as_str())
        .collect();
    names.sort_unstable();
    assert_eq!(
        names,
        ["other/settings", "shop/settings", "shop/web", "web"]
    );

    apply_release(&mut model, "bad");
    model.advance_time(20);
    model.restart_hub();
    assert_eq!(
        (model.list_images()[0], count_objects_with(&model, "v1")),
        ("bad", [0, 2, 2, 2, 2])
    );
    model.advance_time(100);
    assert_eq!(
        (model.list_images(), count_objects_with(&model, "v1")),
        (["v1"; 5], [2; 5])
    );
    apply_release(&mut model, "v3");
    model.advance_time(60);
    assert_eq!(
        (model.list_images(), count_objects_with(&model, "v3")),
        (["v3"; 5], [2; 5])
    );
}

#[test]
fn rollout_never_dispatches_deleted_or_replaced_job() {
    let selectors = json!([{"apiVersion": "*", "kind": "*"}]);
    let mut model = RolloutModel::with_converged_workload(json!({}));
    let mut policy = model.apply_rollout_policy(json!({"grouping": "Policy"}));
    policy["spec"]["resourceSelectors"] = selectors.clone();
    model.apply_object(policy);
    model.apply_object(json!({
        "apiVersion": "policy.karmada.io/v1alpha1",
        "kind": "PropagationPolicy",
        "metadata": {"namespace": "shop", "name": "all"},
        "spec": {"resourceSelectors": selectors, "placement": {}},
    }));
    model.apply_object(build_job("first", "v1"));
    model.finish_rollout();
    assert_eq!(model.list_dispatch_targets(&build_job("", "")), "abcde");

    // Helm deletes and immediately recreates a hook, with an identical manifest.
    model.apply_object(build_job("second", "v1"));
    assert_eq!(model.list_dispatch_targets(&build_job("", "")), "");
    model.advance_time(10);
    assert_eq!(model.list_dispatch_targets(&build_job("", "")), "a");
    model.request_action(RolloutAction::Undo, model.get_only_status().stable);
    model.advance_time(10);
    assert_eq!(
        (
            model.get_only_status().phase,
            model.list_dispatch_targets(&build_job("", ""))
        ),
        (RolloutPhase::RolledBack, "".into())
    );
    model.delete_object(&build_job("", ""));
    assert_eq!(model.list_clusters("Job shop/migration"), "");
}
