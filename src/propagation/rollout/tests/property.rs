//! Random edits, failures, requests and restarts. The invariants are checked on member state.

use std::collections::HashMap;

use fastrand::Rng;
use jiff::{SignedDuration, Timestamp};
use rayon::prelude::*;
use serde_json::json;

use super::model::{
    CLUSTERS, RolloutModel, SOAK_DURATION, WAVE_INDICES, WorkloadVersion, build_deployment,
    build_secret,
};
use crate::api::object::ObjectExt;
use crate::api::rollout::{RolloutAction, RolloutPhase};
use crate::propagation::rollout::history::MAX_HISTORY_REVISIONS;
use crate::propagation::rollout::{RevisionHealth, RolloutHealthSource};

struct PropertyTestCase {
    seed: u64,
    model: RolloutModel,
    /// The template's image, the Secret's value, and an image override for one cluster index.
    desired: (String, String, Option<(usize, String)>),
    /// The expected version on each member after each edit.
    rendered_versions: Vec<[WorkloadVersion; 5]>,
    /// The last observed version on each member, and whether the member was reachable.
    observed_versions: [(WorkloadVersion, bool); 5],
    first_observed_at: HashMap<(usize, WorkloadVersion), Timestamp>,
    forward_write_count: usize,
    rollback_count: usize,
}

impl PropertyTestCase {
    fn new(seed: u64) -> Self {
        let mut model = RolloutModel::with_converged_workload(
            json!({"onFailure": if seed.is_multiple_of(4) { "Halt" } else { "Rollback" }}),
        );
        let mut write_rng = Rng::with_seed(seed);
        model.should_drop_write = Box::new(move || write_rng.u8(..10) == 0);
        let observed_versions = CLUSTERS.map(|name| (model.get_web_version(name), true));
        let first_observed_at = (0..5)
            .map(|index| {
                (
                    (index, observed_versions[index].0.clone()),
                    Timestamp::UNIX_EPOCH,
                )
            })
            .collect();
        let desired = ("v1".into(), "s1".into(), None);
        let rendered_versions = vec![observed_versions.clone().map(|(version, _)| version)];
        Self {
            seed,
            model,
            desired,
            rendered_versions,
            observed_versions,
            first_observed_at,
            forward_write_count: 0,
            rollback_count: 0,
        }
    }

    fn apply_desired_state(&mut self) {
        let (image, value, image_override) = &self.desired;
        let rule = |(index, image): &(usize, String)| {
            let path = "/spec/template/spec/containers/0/image";
            let patch = json!({"operator": "replace", "path": path, "value": image});
            let target = json!({"clusterNames": [CLUSTERS[*index]]});
            json!({"targetCluster": target, "overriders": {"plaintext": [patch]}})
        };
        self.model.apply_object(build_secret("settings", value));
        self.model
            .apply_object(build_deployment("web", image, "settings"));
        self.model
            .apply_override_policy("Deployment", image_override.iter().map(rule).collect());
        self.rendered_versions.push(std::array::from_fn(|index| {
            let cluster_image = image_override
                .as_ref()
                .filter(|(override_index, _)| *override_index == index)
                .map_or(image, |(_, image)| image);
            (cluster_image.clone(), value.clone())
        }));
    }

    fn run_random_action(&mut self, rng: &mut Rng) {
        let tag = format!(
            "{}{}",
            if rng.u8(..4) == 0 { "bad" } else { "v" },
            self.rendered_versions.len() + 1
        );
        let newest = self.model.get_status().revision;
        match rng.u8(..20) {
            kind @ 0..=3 => {
                match kind {
                    0 => self.desired.0 = tag,
                    1 => self.desired.1 = tag,
                    2 => self.desired = (tag.clone(), tag, None),
                    _ => self.desired.2 = Some((rng.usize(..5), tag)),
                }
                self.apply_desired_state();
            }
            4 => {
                _ = self
                    .model
                    .unreachable_clusters
                    .insert(CLUSTERS[rng.usize(..5)])
            }
            5..=7 => self.model.unreachable_clusters.clear(),
            8 | 9 => self.model.restart_hub(),
            10..=13 => self.model.approve_last_wave(),
            14 => self
                .model
                .update_rollout_specs(|spec, _| spec.paused = true),
            15..=17 => self
                .model
                .update_rollout_specs(|spec, _| spec.paused = false),
            18 => self.model.request_action(RolloutAction::Retry, newest),
            _ => self
                .model
                .request_action(RolloutAction::Undo, rng.u64(1..=newest)),
        }
        self.model.run_until_idle();
        self.check_invariants();
        let limit = [2, 10, 90][rng.usize(..3)];
        self.advance_time(rng.i64(0..limit));
    }

    fn advance_time(&mut self, seconds: i64) {
        let end = self.model.now + SignedDuration::from_secs(seconds);
        while self.model.now < end {
            self.model.advance_to_next_event(end);
            self.check_invariants();
        }
    }

    fn is_cluster_healthy(&self, index: usize) -> bool {
        self.model
            .get_health(&build_deployment("web", "", "").to_key(), CLUSTERS[index])
            == RevisionHealth::Healthy
    }

    fn check_invariants(&mut self) {
        let model = &self.model;
        let now = model.now;
        let rollout = model.stored_rollouts.values().next().unwrap();
        let context = format!("seed {} at {now}", self.seed);
        assert!(
            rollout.status.history.len() <= MAX_HISTORY_REVISIONS + 2 * CLUSTERS.len(),
            "{context}"
        );
        let current_versions = CLUSTERS.map(|name| {
            (
                model.get_web_version(name),
                !model.unreachable_clusters.contains(name),
            )
        });
        for (index, (version, _)) in current_versions
            .iter()
            .enumerate()
            .filter(|(index, (version, _))| *version != self.observed_versions[*index].0)
        {
            let context = || {
                format!(
                    "{context}: {} received {version:?}: {:?}",
                    CLUSTERS[index], rollout.status.waves
                )
            };
            let mut rendered_versions = self
                .rendered_versions
                .iter()
                .filter(|versions| versions[index] == *version)
                .peekable();
            assert!(
                rendered_versions.peek().is_some(),
                "no edit rendered this image and Secret together: {}",
                context()
            );
            let was_new = !self
                .first_observed_at
                .contains_key(&(index, version.clone()));
            self.first_observed_at
                .entry((index, version.clone()))
                .or_insert(now);
            // A member that reconnects receives the decisions made while it was unreachable.
            if !self.observed_versions[index].1 {
                continue;
            }
            if rollout.status.phase == RolloutPhase::RolledBack {
                assert!(!was_new, "a rollback wrote a new version: {}", context());
                self.rollback_count += 1;
                continue;
            }
            self.forward_write_count += 1;
            let is_verified = |versions: &[WorkloadVersion; 5]| {
                let mut earlier = (0..5).filter(|other| WAVE_INDICES[*other] < WAVE_INDICES[index]);
                let is_soaked = || {
                    WAVE_INDICES[index] == 0
                        || self.first_observed_at[&(0, versions[0].clone())] + SOAK_DURATION <= now
                };
                earlier.all(|other| {
                    current_versions[other].0 == versions[other] && self.is_cluster_healthy(other)
                }) && is_soaked()
            };
            assert!(
                rendered_versions.any(is_verified),
                "written before an earlier wave completed: {}",
                context()
            );
            assert!(!rollout.spec.paused, "written while paused: {}", context());
            let is_approved = rollout.spec.approved.revision == rollout.status.revision;
            assert!(
                WAVE_INDICES[index] < 2 || is_approved,
                "written without approval: {}",
                context()
            );
            assert!(
                index != 2 || self.is_cluster_healthy(1),
                "maxConcurrent was exceeded: {}",
                context()
            );
        }
        self.observed_versions = current_versions;
    }
}

#[test]
fn rollout_preserves_wave_order_and_converges_under_random_actions() {
    let run_seed = |seed| {
        let mut test_case = PropertyTestCase::new(seed);
        let mut rng = Rng::with_seed(seed);
        for _ in 0..50 {
            test_case.run_random_action(&mut rng);
        }

        test_case.model.unreachable_clusters.clear();
        test_case
            .model
            .update_rollout_specs(|spec, _| spec.paused = false);
        test_case.advance_time(10);
        test_case.desired = ("good".into(), "good".into(), None);
        test_case.apply_desired_state();
        test_case.advance_time(20);
        test_case.model.approve_last_wave();
        test_case.advance_time(200);
        assert_eq!(
            (
                test_case.model.list_images(),
                test_case.model.get_status().phase
            ),
            (["good"; 5], RolloutPhase::Complete),
            "seed {seed}"
        );
        assert!(
            test_case.model.snapshot_secrets.len() <= 2 * MAX_HISTORY_REVISIONS,
            "seed {seed}"
        );
        (test_case.forward_write_count, test_case.rollback_count)
    };
    let counts = (0..40_u64).into_par_iter().map(run_seed);
    let (forward_write_count, rollback_count) =
        counts.reduce(|| (0, 0), |a, b| (a.0 + b.0, a.1 + b.1));
    assert!(
        forward_write_count > 400 && rollback_count > 40,
        "too few cases: {forward_write_count} forward writes and {rollback_count} rollbacks"
    );
}
