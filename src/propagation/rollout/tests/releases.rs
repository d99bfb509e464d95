//! Random multi-write releases, with restarts and dropped writes. Only member state is checked.

use std::collections::HashSet;

use fastrand::Rng;
use jiff::SignedDuration;
use serde_json::json;

use super::model::{CLUSTERS, RolloutModel, build_deployment, build_secret};
use crate::api::rollout::RolloutPhase;

/// Runs `model` for `seconds`, and calls `check` after every step.
fn run_model_with_invariant(
    model: &mut RolloutModel,
    seconds: i64,
    check: &mut impl FnMut(&RolloutModel),
) {
    let end = model.now + SignedDuration::from_secs(seconds);
    model.run_until_idle();
    check(model);
    while model.now < end {
        model.advance_to_next_event(end);
        check(model);
    }
}

/// Runs `model` for a random duration, with random restarts and approvals.
fn run_random_actions(
    model: &mut RolloutModel,
    rng: &mut Rng,
    check: &mut impl FnMut(&RolloutModel),
) {
    for _ in 0..3 {
        let limit = [5, 30, 90][rng.usize(..3)];
        run_model_with_invariant(model, rng.i64(0..limit), check);
        if rng.bool() {
            model.restart_hub()
        } else {
            model.approve_last_wave()
        }
    }
}

fn build_lossy_model(seed: u64, grouping: &str) -> RolloutModel {
    let on_failure = if seed.is_multiple_of(3) {
        "Halt"
    } else {
        "Rollback"
    };
    let mut model = RolloutModel::with_converged_workload(
        json!({"grouping": grouping, "onFailure": on_failure}),
    );
    let mut rng = Rng::with_seed(seed);
    model.should_drop_write = Box::new(move || rng.u8(..10) == 0);
    model
}

#[test]
fn rollout_maintains_healthy_workload_under_random_renames() {
    let mut rollback_count = 0;
    for seed in 0..24 {
        let mut model = build_lossy_model(
            seed,
            if seed.is_multiple_of(2) {
                "Workload"
            } else {
                "Policy"
            },
        );
        let mut rng = Rng::with_seed(seed);
        let mut check = |model: &RolloutModel| {
            for cluster in CLUSTERS {
                assert!(
                    model.has_healthy_workload(cluster),
                    "seed {seed} at {}: {cluster}: {:#?}",
                    model.now,
                    model.stored_rollouts
                );
            }
        };
        let mut current = [
            build_deployment("web", "v1", "settings"),
            build_secret("settings", "s1"),
        ];
        for index in 0..5 {
            let name = format!("web-{index}");
            let image = if index < 4 && rng.bool() {
                "bad"
            } else {
                "good"
            };
            let next = [
                build_deployment(&name, image, &name),
                build_secret(&name, "s1"),
            ];
            let mut writes = [0, 1, 2, 3];
            rng.shuffle(&mut writes);
            for write in writes {
                if write < 2 {
                    model.apply_object(next[write].clone())
                } else {
                    model.delete_object(&current[write - 2])
                }
                run_model_with_invariant(&mut model, rng.i64(0..3), &mut check);
                if rng.u8(..6) == 0 {
                    model.restart_hub();
                }
            }
            current = next;
            run_random_actions(&mut model, &mut rng, &mut check);
            rollback_count += model
                .stored_rollouts
                .values()
                .filter(|rollout| rollout.status.phase == RolloutPhase::RolledBack)
                .count();
        }
        run_model_with_invariant(&mut model, 30, &mut check);
        model.approve_last_wave();
        run_model_with_invariant(&mut model, 200, &mut check);
        let expected = [["Secret shop/web-4", "Deployment shop/web-4"]; 5];
        assert_eq!(
            CLUSTERS.map(|name| model.list_member_objects(name)),
            expected,
            "seed {seed}: {:#?}",
            model.stored_rollouts
        );

        for object in current.iter() {
            model.delete_object(object);
        }
        model.advance_time(20);
        model.finish_rollout();
        assert_eq!(
            (model.count_member_objects(), model.stored_rollouts.len()),
            (0, 0),
            "seed {seed}"
        );
    }
    assert!(
        rollback_count > 5,
        "only {rollback_count} rollbacks were exercised"
    );
}

#[test]
fn policy_group_never_mixes_release_versions_on_one_cluster() {
    const NAMES: [&str; 3] = ["web", "api", "worker"];
    let mut versions = HashSet::new();
    for seed in 0..12 {
        let mut model = build_lossy_model(seed, "Policy");
        let mut rng = Rng::with_seed(seed);
        for name in NAMES {
            model.apply_object(build_secret(name, "s1"));
            model.apply_object(build_deployment(name, "v1", name));
        }
        model.advance_time(20);
        model.finish_rollout();
        let mut check = |model: &RolloutModel| {
            for cluster in CLUSTERS {
                let tags = NAMES.map(|name| {
                    model
                        .get_workload_version(name, cluster)
                        .0
                        .replace("bad", "v")
                });
                assert!(
                    tags.iter().all(|tag| *tag == tags[0]),
                    "seed {seed} at {}: {cluster}: {tags:?}",
                    model.now
                );
                versions.insert((cluster, tags[0].clone()));
            }
        };
        for version in 2..7 {
            let failing_index = rng.usize(..2 * NAMES.len());
            for (index, name) in NAMES.into_iter().enumerate() {
                let prefix = if index == failing_index { "bad" } else { "v" };
                model.apply_object(build_deployment(name, &format!("{prefix}{version}"), name));
                run_model_with_invariant(&mut model, rng.i64(0..5), &mut check);
            }
            run_random_actions(&mut model, &mut rng, &mut check);
        }
    }
    assert!(
        versions.len() > 20,
        "only {} pairs of cluster and version were exercised",
        versions.len()
    );
}
