//! Soaks, progress deadlines and delays across restarts, clock steps and unobserved members.

use jiff::SignedDuration;
use serde_json::{Value, json};

use super::model::{RolloutModel, build_deployment};
use crate::api::rollout::{ClusterRolloutState, RolloutPhase, WaveState};

const CANARY_ONLY: [&str; 5] = ["v2", "v1", "v1", "v1", "v1"];

/// A model whose canary has just begun a soak of `soak` on v2.
fn start_soak(soak: &str) -> RolloutModel {
    let canary = json!({"name": "canary", "clusters": {"clusterNames": ["a"]}, "soak": soak});
    let mut model = RolloutModel::with_converged_workload(json!({"waves": [canary]}));
    model.apply_object(build_deployment("web", "v2", "settings"));
    model.run_until(|model| model.get_status().waves[0].state == WaveState::Soaking);
    model
}

/// Runs `model` until `is_done`, and returns the number of seconds that took.
fn measure_seconds_until(model: &mut RolloutModel, is_done: impl Fn(&RolloutModel) -> bool) -> i64 {
    let start = model.now;
    model.run_until(is_done);
    model.now.duration_since(start).as_secs()
}

fn measure_remaining_soak(model: &mut RolloutModel) -> i64 {
    measure_seconds_until(model, |model| model.list_images() != CANARY_ONLY)
}

fn restart_after_downtime(model: &mut RolloutModel, seconds: i64) {
    model.now += SignedDuration::from_secs(seconds);
    model.restart_hub();
}

#[test]
fn soak_excludes_downtime_and_retains_stored_progress() {
    for (soak, observed_seconds, downtime_seconds, expected_seconds) in [
        ("30m", 600, 3600, 1200),
        // Progress since the last checkpoint is lost.
        ("30m", 630, 5, 1200),
        // After a gap, the wave is observed for as long as the gap lasted, up to a minute.
        ("30m", 1799, 3600, 60),
        ("20s", 18, 20, 20),
        ("20s", 18, 5, 5),
    ] {
        let mut model = start_soak(soak);
        model.advance_time(observed_seconds);
        restart_after_downtime(&mut model, downtime_seconds);
        assert_eq!(
            measure_remaining_soak(&mut model),
            expected_seconds,
            "{soak} {observed_seconds} {downtime_seconds}"
        );
    }
}

#[test]
fn soak_completes_although_hub_restarts_every_ten_minutes() {
    let mut model = start_soak("30m");
    for _ in 0..3 {
        model.advance_time(590);
        restart_after_downtime(&mut model, 10);
    }
    assert_eq!(measure_remaining_soak(&mut model), 180);
}

#[test]
fn soak_ignores_wall_clock_steps() {
    for step_seconds in [3600, -3600] {
        let mut model = start_soak("30m");
        model.advance_time(100);
        model.step_wall_clock(step_seconds);
        assert_eq!(measure_remaining_soak(&mut model), 1700);
    }
}

#[test]
fn soak_is_suspended_while_cluster_is_unobserved() {
    let mut model = start_soak("10m");
    model.advance_time(115);
    model.unobserved_clusters.insert("a");
    model.advance_time(700);
    assert_eq!(model.list_images(), CANARY_ONLY);
    assert!(
        model
            .get_status()
            .message
            .ends_with("cannot observe cluster a")
    );
    model.unobserved_clusters.clear();
    model.run_until_idle();
    // The 15 s in which a probe detects an outage do not count either.
    assert_eq!(measure_remaining_soak(&mut model), 500);
}

#[test]
fn soak_ends_only_after_its_clusters_answer_a_probe() {
    let mut model = start_soak("10m");
    model.advance_time(590);
    model.hung_clusters.insert("a");
    model.advance_time(20);
    assert_eq!(model.list_images(), CANARY_ONLY);
    model.hung_clusters.clear();
    model.advance_time(1);
    assert_ne!(model.list_images(), CANARY_ONLY);
}

#[test]
fn soak_stored_by_release_0_1_0_begins_again() {
    let mut model = start_soak("10m");
    for rollout in model.stored_rollouts.values_mut() {
        rollout.status.observed_at = None;
    }
    restart_after_downtime(&mut model, 3600);
    assert_eq!(measure_remaining_soak(&mut model), 600);
}

#[test]
fn progress_deadline_excludes_downtime_and_wall_clock_steps() {
    let interruptions: [fn(&mut RolloutModel); 3] = [
        |model| restart_after_downtime(model, 3600),
        |model| model.step_wall_clock(3600),
        |model| model.step_wall_clock(-3600),
    ];
    for interrupt in interruptions {
        let mut model = RolloutModel::with_converged_workload(json!({"progressDeadline": "10m"}));
        model.apply_object(build_deployment("web", "bad", "settings"));
        model.run_until(|model| model.list_images()[0] == "bad");
        // The last checkpoint is a minute after the write that reported the crashing pods.
        model.advance_time(60);
        interrupt(&mut model);
        let is_rolled_back =
            |model: &RolloutModel| model.get_status().phase == RolloutPhase::RolledBack;
        assert_eq!(measure_seconds_until(&mut model, is_rolled_back), 540);
    }
}

#[test]
fn rollout_without_running_timer_is_not_written_after_restart() {
    let mut model = RolloutModel::with_converged_workload(json!({}));
    model.apply_object(build_deployment("web", "v2", "settings"));
    model.advance_time(100);
    assert_eq!(
        model.get_status().waves[2].state,
        WaveState::AwaitingApproval
    );
    let written_bytes = model.written_bytes;
    restart_after_downtime(&mut model, 100);
    model.advance_time(600);
    assert_eq!(model.written_bytes, written_bytes);
}

/// A model whose canary is unhealthy on a revision that is in progress, and its rollout policy.
fn start_unhealthy_revision(grouping: &str) -> (RolloutModel, Value) {
    let mut model = RolloutModel::with_converged_workload(json!({"grouping": grouping}));
    let policy = model.apply_rollout_policy(json!({"grouping": grouping}));
    model.apply_object(build_deployment("web", "bad", "settings"));
    model.advance_time(10);
    (model, policy)
}

#[test]
fn deleted_policy_stays_active_after_restart() {
    for grouping in ["Workload", "Policy"] {
        let (mut model, policy) = start_unhealthy_revision(grouping);
        model.restart_hub_without(&[&policy]);
        model.advance_time(4);
        assert_eq!(
            model.list_images(),
            ["bad", "v1", "v1", "v1", "v1"],
            "{grouping}"
        );
        model.advance_time(2);
        assert_eq!(
            (model.list_images(), model.stored_rollouts.len()),
            (["bad"; 5], 0),
            "{grouping}"
        );
    }
}

#[test]
fn policy_recreated_after_restart_continues_its_waves() {
    for grouping in ["Workload", "Policy"] {
        let (mut model, policy) = start_unhealthy_revision(grouping);
        model.restart_hub_without(&[&policy]);
        model.advance_time(4);
        assert_eq!(model.get_only_status().waves[0].state, WaveState::Updating);
        model.apply_object(policy);
        model.advance_time(100);
        assert_eq!(model.list_images(), ["v1"; 5], "{grouping}");
    }
}

#[test]
fn deletion_with_its_policy_is_delayed_after_restart() {
    let (mut model, policy) = start_unhealthy_revision("Workload");
    model.restart_hub_without(&[&policy, &build_deployment("web", "", "")]);
    model.advance_time(4);
    assert_eq!(model.list_images(), ["bad", "v1", "v1", "v1", "v1"]);
    model.advance_time(20);
    assert_eq!(model.count_member_objects(), 0);
}

#[test]
fn continuous_edits_create_revision_within_debounce_limit() {
    for (grouping, limit_millis) in [("Workload", 10_000), ("Policy", 60_000)] {
        let mut model = RolloutModel::with_converged_workload(json!({"grouping": grouping}));
        let start = model.now;
        for index in 0..200 {
            model.apply_object(build_deployment(
                "web",
                &format!("edit-{index}"),
                "settings",
            ));
            model.run_until_idle();
            if model.list_images()[0] != "v1" {
                break;
            }
            model.now += SignedDuration::from_millis(500);
        }
        assert_eq!(model.now.duration_since(start).as_millis(), limit_millis);
    }
}

#[test]
fn cluster_with_newer_write_is_reported_and_has_no_deadline() {
    let get_canary_state =
        |model: &RolloutModel| model.get_status().waves[0].clusters[0].status.state;
    for (image, phase) in [
        ("v2", RolloutPhase::Complete),
        ("bad", RolloutPhase::RolledBack),
    ] {
        let mut model = RolloutModel::with_converged_workload(json!({}));
        model.suspended_clusters.insert("a");
        model.advance_time(1);
        assert_eq!(get_canary_state(&model), ClusterRolloutState::Suspended);
        model.suspended_clusters.clear();
        model.advance_time(1);
        assert_eq!(get_canary_state(&model), ClusterRolloutState::Healthy);

        model.suspended_clusters.insert("a");
        model.apply_object(build_deployment("web", image, "settings"));
        model.advance_time(3600);
        model.restart_hub();
        model.advance_time(100);
        assert_eq!(
            model.get_status().message,
            "wave canary waits for a (the member is newer)"
        );
        assert_eq!(model.list_images(), ["v1"; 5]);

        model.suspended_clusters.clear();
        model.advance_time(20);
        assert_eq!(model.list_images(), [image, "v1", "v1", "v1", "v1"]);
        model.finish_rollout();
        assert_eq!(model.get_status().phase, phase);
    }
}
