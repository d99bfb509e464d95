//! Rollouts with many templates or clusters, whose long lists are stored as pages.

use serde_json::{Value, json};

use super::model::{RolloutModel, build_deployment, build_secret};
use crate::api::rollout::{RolloutAction, RolloutPhase};
use crate::propagation::rollout::history::MAX_HISTORY_REVISIONS;
use crate::propagation::rollout::is_page_id;

/// A model in which `web` and `count` other workloads share a Secret, and have completed revision 1.
fn build_large_group(count: usize) -> RolloutModel {
    let mut model = RolloutModel::new(
        json!({"waves": [{"name": "canary", "clusters": {"clusterNames": ["a"]}}]}),
    );
    let workloads =
        (0..count).map(|index| build_deployment(&format!("worker-{index}"), "v1", "settings"));
    model.apply_templates(workloads.chain([
        build_secret("settings", "s1"),
        build_deployment("web", "v1", "settings"),
    ]));
    model.advance_time(15);
    assert_eq!(model.get_status().phase, RolloutPhase::Complete);
    model
}

fn roll_out_image(model: &mut RolloutModel, image: &str) {
    model.apply_templates([build_deployment("web", image, "settings")]);
    model.advance_time(15);
}

fn get_rollout_manifest(model: &RolloutModel) -> Value {
    model.stored_rollouts.values().next().unwrap().to_manifest()
}

#[test]
fn edit_plans_one_template_and_stores_one_page_in_large_group() {
    let mut model = build_large_group(200);
    roll_out_image(&mut model, "v2");
    model.plan_count = 0;
    model.written_bytes = 0;
    let secret_count = model.snapshot_secrets.len();
    roll_out_image(&mut model, "v3");
    assert_eq!(model.list_images(), ["v3"; 5]);
    // A snapshot, a page of entries and an index.
    assert_eq!(model.snapshot_secrets.len(), secret_count + 3);
    assert!(model.plan_count < 10, "{}", model.plan_count);
    assert!(model.written_bytes < 60_000, "{}", model.written_bytes);
}

#[test]
fn large_group_retains_history_and_undoes_after_restart() {
    let mut model = build_large_group(60);
    for version in 2..14 {
        roll_out_image(&mut model, &format!("v{version}"));
    }
    assert_eq!(model.get_status().history.len(), MAX_HISTORY_REVISIONS);
    assert!(get_rollout_manifest(&model).to_string().len() < 4000);

    let written_bytes = model.written_bytes;
    model.restart_hub();
    model.advance_time(15);
    assert_eq!(model.written_bytes, written_bytes);
    model.request_action(RolloutAction::Undo, 5);
    model.advance_time(5);
    assert_eq!(model.list_images(), ["v5"; 5]);

    let policy = model.apply_rollout_policy(json!({}));
    model.request_action(RolloutAction::Retry, 13);
    model.delete_object(&policy);
    model.advance_time(15);
    assert_eq!(
        (model.stored_rollouts.len(), model.snapshot_secrets.len()),
        (0, 0)
    );
}

#[test]
fn inline_rollout_of_release_0_1_0_is_paged_by_its_next_write() {
    let mut model = build_large_group(60);
    roll_out_image(&mut model, "v2");
    for rollout in model.stored_rollouts.values_mut() {
        let inline = model
            .store
            .resolve_pages(rollout.clone())
            .unwrap()
            .to_manifest();
        *rollout = serde_json::from_value(inline).unwrap();
    }
    model.snapshot_secrets.retain(|id, _| !is_page_id(id));
    let written_bytes = model.written_bytes;
    model.restart_hub();
    model.advance_time(15);
    assert_eq!(
        (model.written_bytes, model.get_status().objects.len()),
        (written_bytes, 62)
    );

    model.request_action(RolloutAction::Undo, 1);
    model.advance_time(5);
    assert_eq!(
        (model.list_images(), model.get_status().objects.len()),
        (["v1"; 5], 0)
    );
}

#[test]
fn missing_page_suspends_only_its_group_and_retains_snapshots() {
    let mut model = build_large_group(60);
    roll_out_image(&mut model, "bad");
    model.advance_time(100);
    let page_id = model.get_status().pages.objects.clone();
    let page = model.snapshot_secrets.remove(&page_id).unwrap();
    let stored_ids: Vec<String> = model.snapshot_secrets.keys().cloned().collect();
    model.restart_hub();
    model.apply_templates([
        build_deployment("worker-7", "v2", "settings"),
        build_deployment("other", "v2", "own"),
        build_secret("own", "s1"),
    ]);
    model.advance_time(30);
    assert_eq!(model.list_images(), ["v1"; 5]);
    let get_canary_image = |model: &RolloutModel, name| model.get_workload_version(name, "a").0;
    assert_eq!(
        ["worker-7", "other"].map(|name| get_canary_image(&model, name)),
        ["v1", "v2"]
    );
    assert!(
        stored_ids
            .iter()
            .all(|id| model.snapshot_secrets.contains_key(id))
    );

    model.snapshot_secrets.insert(page_id, page);
    model.restart_hub();
    model.advance_time(5);
    assert_eq!(get_canary_image(&model, "worker-7"), "v2");
}

#[test]
fn rollout_size_is_bounded_when_every_cluster_has_distinct_message() {
    const CLUSTER_COUNT: usize = 300;
    let mut model = RolloutModel::new(json!({"waves": [{"name": "all"}]}));
    model.join_clusters((0..CLUSTER_COUNT).map(|index| format!("member-{index:04}")));
    model.set_placement(&[], None);
    model.has_distinct_messages = true;
    model.apply_templates([build_deployment("web", "bad", "settings")]);
    model.advance_time(2);
    let status = model.get_status();
    assert_eq!(status.iter_cluster_statuses().count(), CLUSTER_COUNT + 5);
    assert_eq!(status.waves[0].clusters.len(), 51);
    model.advance_time(60);
    assert_eq!(model.get_status().phase, RolloutPhase::Halted);
}
