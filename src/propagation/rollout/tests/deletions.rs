//! Deleted templates, renames, and deleted policies.

use serde_json::{Value, json};

use super::model::{CLUSTERS, RolloutModel, build_deployment, build_secret};
use crate::api::rollout::{RolloutAction, RolloutPhase};

const OLD_WORKLOAD: &str = "Deployment shop/web";
const NEW_WORKLOAD: &str = "Deployment shop/web-2";

fn rename_workload(model: &mut RolloutModel, image: &str) {
    model.apply_object(build_deployment("web-2", image, "settings"));
    model.delete_object(&build_deployment("web", "", ""));
}

fn build_service_account(name: &str) -> Value {
    json!({"apiVersion": "v1", "kind": "ServiceAccount", "metadata": {"namespace": "shop", "name": name}})
}

#[test]
fn deletion_proceeds_in_waves_and_removes_stored_state() {
    let mut model = RolloutModel::with_converged_workload(json!({}));
    model.delete_object(&build_deployment("web", "", ""));
    model.delete_object(&build_secret("settings", ""));
    model.advance_time(15);
    assert_eq!(model.list_images(), ["", "v1", "v1", "v1", "v1"]);
    model.restart_hub();
    model.advance_time(3600);
    assert_eq!(model.rollout_deletion_count, 0);
    assert_eq!(
        (model.list_images(), model.get_web_version("e").1.as_str()),
        (["", "", "", "v1", "v1"], "s1")
    );
    assert_eq!(
        model.get_status().history[1].change,
        "Deployment web (deleted)"
    );
    model.finish_rollout();
    assert_eq!(
        (
            model.count_member_objects(),
            model.stored_rollouts.len(),
            model.snapshot_secrets.len()
        ),
        (0, 0, 0)
    );
}

#[test]
fn undo_restores_deleted_workload_with_replica_distribution() {
    let mut model = RolloutModel::new(json!({}));
    let mut workload = build_deployment("web", "v1", "settings");
    workload["spec"]["replicas"] = 6.into();
    model.set_placement(&["a", "b", "e"], Some("Divided"));
    model.apply_object(build_secret("settings", "s1"));
    model.apply_object(workload.clone());
    model.finish_rollout();
    model.delete_object(&workload);
    model.advance_time(100);
    assert_eq!(model.list_replicas(), [0, 0, 0, 0, 2]);
    model.restart_hub();
    model.request_action(RolloutAction::Undo, 1);
    model.advance_time(10);
    assert_eq!(
        (model.list_replicas(), model.get_web_version("a").1.as_str()),
        ([2, 2, 0, 0, 2], "s1")
    );
}

#[test]
fn failed_rename_retains_old_workload_in_any_write_order() {
    for (grouping, creation_delay) in [
        ("Workload", -5),
        ("Workload", 0),
        ("Workload", 5),
        ("Policy", -5),
        ("Policy", 5),
    ] {
        let mut model = RolloutModel::with_converged_workload(json!({"grouping": grouping}));
        let mut steps: [&dyn Fn(&mut RolloutModel); 2] = [
            &|model| model.delete_object(&build_deployment("web", "", "")),
            &|model| model.apply_object(build_deployment("web-2", "bad", "settings")),
        ];
        if creation_delay < 0 {
            steps.reverse();
        }
        steps[0](&mut model);
        model.advance_time(i64::abs(creation_delay));
        steps[1](&mut model);
        for _ in 0..10 {
            model.advance_time(15);
            model.restart_hub();
            assert_eq!(
                model.list_images(),
                ["v1"; 5],
                "{grouping} {creation_delay}"
            );
        }
        assert_eq!(model.get_only_status().phase, RolloutPhase::RolledBack);
        assert_eq!(model.list_clusters(NEW_WORKLOAD), "");

        // The writes of `helm rollback`.
        model.apply_object(build_deployment("web", "v1", "settings"));
        model.delete_object(&build_deployment("web-2", "", ""));
        model.advance_time(60);
        assert_eq!(
            (model.list_images(), model.get_only_status().phase),
            (["v1"; 5], RolloutPhase::Complete)
        );
        assert_eq!(model.get_only_status().objects.len(), 2);
    }
}

#[test]
fn rollback_restores_old_workload_and_dependencies_before_removing_replacement() {
    let mut model = RolloutModel::new(json!({}));
    let mut old_workload = build_deployment("web", "v1", "settings");
    old_workload["spec"]["template"]["spec"]["serviceAccountName"] = "web".into();
    let dependencies = [build_secret("settings", "s1"), build_service_account("web")];
    for object in dependencies.iter().chain([&old_workload]) {
        model.apply_object(object.clone());
    }
    model.finish_rollout();

    model.apply_object(build_secret("settings-2", "s2"));
    model.apply_object(build_deployment("web-2", "v2", "settings-2"));
    for object in dependencies.iter() {
        model.delete_object(object);
    }
    model.advance_time(3);
    model.delete_object(&old_workload);
    model.unreachable_clusters.insert("b");
    model.advance_time(40);
    assert_eq!(
        [OLD_WORKLOAD, NEW_WORKLOAD].map(|name| model.list_clusters(name)),
        ["bcde", "a"]
    );
    model.restart_hub();
    model.run_until(|model| model.get_status().phase == RolloutPhase::RolledBack);
    assert_eq!(
        [OLD_WORKLOAD, NEW_WORKLOAD].map(|name| model.list_clusters(name)),
        ["abcde", "a"]
    );
    model.advance_time(10);
    assert_eq!(model.list_clusters(NEW_WORKLOAD), "");
    assert_eq!(
        (
            model.get_web_version("a").1.as_str(),
            model.list_clusters("ServiceAccount shop/web").as_str()
        ),
        ("s1", "abcde")
    );

    model.unreachable_clusters.clear();
    model.request_action(RolloutAction::Retry, model.get_status().revision);
    model.finish_rollout();
    assert_eq!(
        CLUSTERS.map(|name| model.list_member_objects(name)),
        [["Secret shop/settings-2", NEW_WORKLOAD]; 5]
    );
    assert_eq!(model.get_only_status().phase, RolloutPhase::Complete);
}

#[test]
fn tolerated_failure_retains_old_workload_until_replacement_is_healthy() {
    let mut model = RolloutModel::with_converged_workload(
        json!({"waves": [{"name": "all", "maxFailures": 1}]}),
    );
    model.unreachable_clusters.insert("e");
    rename_workload(&mut model, "v2");
    model.advance_time(300);
    assert_eq!(
        (
            model.list_clusters(OLD_WORKLOAD).as_str(),
            model.get_status().phase
        ),
        ("e", RolloutPhase::Complete)
    );
    model.unreachable_clusters.clear();
    model.advance_time(10);
    assert_eq!(
        [OLD_WORKLOAD, NEW_WORKLOAD].map(|name| model.list_clusters(name)),
        ["", "abcde"]
    );
}

#[test]
fn deleted_dependency_is_removed_after_debounce_interval() {
    let mut model = RolloutModel::with_converged_workload(json!({}));
    model.delete_object(&build_secret("settings", ""));
    model.advance_time(15);
    assert_eq!(
        CLUSTERS.map(|name| model.list_member_objects(name)),
        [[OLD_WORKLOAD]; 5]
    );
}

#[test]
fn deletion_removes_all_member_objects_in_any_order() {
    for (first_index, grouping) in (0..3).flat_map(|index| [(index, "Workload"), (index, "Policy")])
    {
        let mut model = RolloutModel::with_converged_workload(json!({"grouping": grouping}));
        rename_workload(&mut model, "bad");
        model.advance_time(200);
        let policy = model.apply_rollout_policy(json!({"grouping": grouping}));
        let mut objects = [
            policy,
            build_secret("settings", ""),
            build_deployment("web-2", "", ""),
        ];
        objects.rotate_left(first_index);
        for object in &objects {
            model.delete_object(object);
            model.advance_time(2);
            assert_eq!(
                model.list_clusters(NEW_WORKLOAD),
                "",
                "{first_index} {grouping}"
            );
        }
        model.advance_time(30);
        assert_eq!(
            (
                model.count_member_objects(),
                model.stored_rollouts.len(),
                model.snapshot_secrets.len()
            ),
            (0, 0, 0),
            "{first_index} {grouping}"
        );
    }
}

#[test]
fn deleted_policy_blocks_failed_revision_until_retry_or_edit() {
    for (spec, canary) in [
        (json!({}), "v1"),
        (json!({"onFailure": "Halt"}), "bad"),
        (json!({"grouping": "Policy"}), "v1"),
    ] {
        for released_image in ["bad", "v3"] {
            let mut model = RolloutModel::with_converged_workload(spec.clone());
            model.apply_object(build_deployment("web", "bad", "settings"));
            model.advance_time(100);
            let policy = model.apply_rollout_policy(spec.clone());
            model.delete_object(&policy);
            model.advance_time(60);
            model.restart_hub();
            model.advance_time(60);
            assert_eq!(
                model.list_images(),
                [canary, "v1", "v1", "v1", "v1"],
                "{spec}"
            );
            assert!(model.get_only_status().policy_removed);

            if released_image == "bad" {
                model.request_action(RolloutAction::Retry, 2);
            } else {
                model.apply_object(build_deployment("web", released_image, "settings"));
            }
            model.advance_time(10);
            assert_eq!(
                (model.list_images(), model.stored_rollouts.len()),
                ([released_image; 5], 0),
                "{spec}"
            );
        }
    }
}

#[test]
fn deleted_policy_retains_old_workload_after_failed_rename() {
    let mut model = RolloutModel::with_converged_workload(json!({}));
    rename_workload(&mut model, "bad");
    model.advance_time(100);
    let policy = model.apply_rollout_policy(json!({}));
    model.delete_object(&policy);
    model.advance_time(60);
    model.restart_hub();
    model.advance_time(60);
    assert_eq!(
        [OLD_WORKLOAD, NEW_WORKLOAD].map(|name| model.list_clusters(name)),
        ["abcde", ""]
    );
}
