//! Tests the decisions against a simulated member. `tests/lab` tests them with real pods.

mod availability;
mod confirmation;
mod dispatch;
mod model;
mod patroni;
mod recovery;
mod restore;
mod scripts;
mod stored_state;

use serde_json::{Value, json};

use self::model::{PodState, SimulatedGroup, build_probe_result, set_pod_status};
use super::state::ComponentPhase;
use super::*;
use crate::api;
use crate::api::health::{AggregatedStatusItem, ResourceHealth};
use crate::api::object::ObjectExt;
use crate::database::render::labels::{COMPONENT, INSTANCE, ROLE};

const UPDATE_STRATEGIES: [&str; 3] = ["Serial", "BestEffortParallel", "Parallel"];
const MEMBERSHIP_ACTIONS: [&str; 5] = [
    "switchover",
    "member-join",
    "log-sync",
    "promote",
    "member-leave",
];

fn create_serial_group(replicas: i32) -> SimulatedGroup {
    SimulatedGroup::new(replicas, "Serial", &["switchover", "backup", "restore"])
}

#[test]
fn update_replaces_followers_then_switches_over_then_replaces_leader() {
    for (strategy, replicas, followers) in [
        ("Serial", 3, &["delete db-1", "delete db-2"][..]),
        (
            "BestEffortParallel",
            5,
            &["delete db-1 db-2", "delete db-3 db-4"],
        ),
        (
            "BestEffortParallel",
            4,
            &["delete db-1", "delete db-2", "delete db-3"],
        ),
        (
            "Parallel",
            7,
            &["delete db-1 db-2 db-3", "delete db-4 db-5 db-6"],
        ),
    ] {
        let mut model = SimulatedGroup::new(replicas, strategy, &["switchover"]);
        model.increment_revision();
        model.run_until_idle();
        assert_eq!(
            model.log,
            [followers, &["switchover db-1", "delete db-0"]].concat(),
            "{strategy}"
        );
        assert_eq!(model.status.phase, ComponentPhase::Running);
        assert_eq!(model.status.pods[0].name, "db-1");
    }
}

#[test]
fn update_blocks_on_failed_switchover_until_job_is_deleted() {
    for (failing_job_prefix, is_switchover_noop, expected_message) in [
        ("switchover", false, "failed (Test)"),
        ("", true, "the leader did not change"),
    ] {
        let mut model = create_serial_group(2);
        model.failing_job_prefix = failing_job_prefix;
        model.is_switchover_noop = is_switchover_noop;
        model.increment_revision();
        model.run_until_idle();
        assert_eq!(model.log, ["delete db-1", "switchover db-1"]);
        assert_eq!(
            (model.status.phase, model.status.ready),
            (ComponentPhase::Abnormal, false)
        );
        assert!(
            model.status.message.contains(expected_message),
            "{}",
            model.status.message
        );

        model.failing_job_prefix = "";
        model.is_switchover_noop = false;
        model.jobs.clear();
        model.run_until_idle();
        assert_eq!(model.log[2..], ["switchover db-1", "delete db-0"]);
    }
}

#[test]
fn update_stops_at_one_unready_pod_and_resumes_with_new_revision() {
    for state in [PodState::Stopped, PodState::Unready] {
        let mut model = create_serial_group(3);
        model.increment_revision();
        model.reconcile_group();
        model.advance_pod(1);
        model.advance_pod(1);
        set_pod_status(model.pods.get_mut(&1).unwrap(), state);
        model.reconcile_repeatedly(3);
        assert_eq!(model.log, ["delete db-1"]);
        model.increment_revision();
        model.reconcile_group();
        assert_eq!(model.log, ["delete db-1", "delete db-1"]);
    }
}

#[test]
fn assign_roles_ignores_probe_errors_and_restores_deleted_label() {
    let mut model = create_serial_group(3);
    model.increment_revision();
    for ordinal in 0..3 {
        model.record_probe_result(ordinal, Err(RoleProbeError::Unreachable("no route".into())));
    }
    model.reconcile_group();
    assert_eq!(
        (model.list_labelled_leaders(), model.log.len()),
        (vec![0], 0)
    );

    json_patch::merge(
        model.pods.get_mut(&0).unwrap(),
        &json!({"metadata": {"labels": {ROLE: null}}}),
    );
    model.probe_all_pods();
    model.apply_role_labels();
    assert_eq!(model.list_labelled_leaders(), [0]);
}

#[test]
fn assign_roles_prefers_promoted_pod_over_restarted_leader() {
    let mut model = create_serial_group(3);
    model.record_probe_result(1, build_probe_result("leader", None));
    model.apply_role_labels();
    model.record_probe_result(0, build_probe_result("leader", None));
    model.reconcile_group();
    assert_eq!(model.list_labelled_leaders(), [1]);
    assert_eq!(
        model.status.message,
        "db-0 also reports the leader role (split brain)"
    );

    model.pods.get_mut(&2).unwrap()["status"]["containerStatuses"][0]["restartCount"] = 1.into();
    model.record_probe_result(2, build_probe_result("leader", None));
    model.apply_role_labels();
    model.record_probe_result(1, build_probe_result("leader", None));
    model.record_probe_result(1, Err(RoleProbeError::NoResponse));
    model.apply_role_labels();
    assert_eq!(model.list_labelled_leaders(), [1]);
}

#[test]
fn probe_view_schedules_same_execs_as_full_group() {
    let mut model = create_serial_group(3);
    let reload = json!({
        "configMap": "c", "container": "main", "mountPath": "/c", "command": ["hup"], "hash": "new",
    });
    model.spec["reloads"] = json!([reload]);
    let config_hash = model.observe_group().compute_config_hash();
    model.pods.get_mut(&1).unwrap()["metadata"]["annotations"][labels::CONFIG_LOADED] =
        config_hash.into();
    set_pod_status(model.pods.get_mut(&2).unwrap(), PodState::Unready);
    let mut group = model.observe_group();
    assign_roles(&mut group, &model.probe_results);
    let list_execs = |group: &ObservedReplicaGroup| {
        let describe_execs = |pod| {
            (
                group.needs_reload(pod),
                group.is_role_unstable(pod),
                format!("{:?}", build_config_loaded_patch(group, pod)),
            )
        };
        group
            .instances
            .iter()
            .map(describe_execs)
            .collect::<Vec<_>>()
    };
    assert_eq!(list_execs(&group.to_probe_view()), list_execs(&group));
    assert_eq!(
        list_execs(&group)
            .iter()
            .map(|(reloads, ..)| *reloads)
            .collect::<Vec<_>>(),
        [true, false, false]
    );
}

#[test]
fn probe_results_ignore_stale_results_and_lower_terms() {
    let mut model = create_serial_group(3);
    let group = model.observe_group();
    let earlier_time = model.probe_results.advance_clock();
    model.record_probe_result(1, build_probe_result("follower", None));
    assert!(!model.probe_results.record_result(
        &group,
        &group.instances[1].run_id,
        earlier_time,
        build_probe_result("leader", None)
    ));
    let now = model.probe_results.advance_clock();
    assert!(!model.probe_results.record_result(
        &group,
        "deleted-pod/0",
        now,
        build_probe_result("leader", None)
    ));

    let build_group_report = |term, leader| {
        let role = |ordinal| {
            if ordinal == leader {
                "leader"
            } else {
                "follower"
            }
            .to_owned()
        };
        Ok((0..3)
            .map(|ordinal| RoleObservation {
                pod: Some(format!("db-{ordinal}")),
                role: role(ordinal),
                term: Some(term),
                report: Default::default(),
            })
            .collect())
    };
    model.record_probe_result(2, build_group_report(10, 2));
    model.apply_role_labels();
    // Terms are compared as numbers, and persist across a hub restart.
    model.probe_results = ProbeResults::default();
    model.record_probe_result(0, build_group_report(9, 0));
    model.record_probe_result(1, build_probe_result("leader", Some(9)));
    model.apply_role_labels();
    assert_eq!(model.list_labelled_leaders(), [2]);
}

#[test]
fn assign_roles_annotates_primary_and_replica_count() {
    let mut model = create_serial_group(3);
    model.spec["workloadType"] = "Replication".into();
    model
        .run_operation(json!({"type": "Switchover", "candidate": "db-2"}))
        .unwrap();
    model.pods.clear();
    model.advance_pod(0);
    let group = model.apply_role_labels();
    assert_eq!(
        model.pods[&0]["metadata"]["annotations"],
        json!({labels::PRIMARY: "db-2", labels::REPLICAS: "3"})
    );
    let MutationAction::Patch(patch) =
        build_leader_variables_patch(&group, &ObservedConfigMap::default())
            .unwrap()
            .action
    else {
        panic!("expected a patch")
    };
    assert_eq!(patch["data"]["KB_LEADER"], "db-2");
}

#[test]
fn reconcile_preserves_single_leader_and_quorum_for_random_pod_states() {
    let models: Vec<_> = (1..=6)
        .map(|replicas| SimulatedGroup::new(replicas, "Serial", &["switchover"]))
        .collect();
    let mut model = create_serial_group(1);
    let mut deletion_count = 0;
    for seed in 0..1500 {
        let mut random = fastrand::Rng::with_seed(seed);
        let converged_model = &models[random.usize(..models.len())];
        model.stateful_set = converged_model.stateful_set.clone();
        model.spec = converged_model.spec.clone();
        model.pods = converged_model.pods.clone();
        model.spec["updateStrategy"] = UPDATE_STRATEGIES[random.usize(..3)].into();
        model.probe_results = ProbeResults::default();
        model.probe_all_pods();
        let fault_range = random.u8(3..30);
        let roles = ["leader", "follower", "learner", "other"];
        for ordinal in model.pods.keys().copied().collect::<Vec<_>>() {
            let pod = model.pods.get_mut(&ordinal).unwrap();
            if random.bool() {
                pod["metadata"]["labels"]["controller-revision-hash"] = "old".into();
            }
            match random.u8(..fault_range * 4) {
                0 => set_pod_status(pod, PodState::Stopped),
                1 => set_pod_status(pod, PodState::Unready),
                2 => pod["metadata"]["deletionTimestamp"] = json!(model.now),
                3 => _ = model.pods.remove(&ordinal),
                4 | 5 => pod["metadata"]["labels"][ROLE] = roles[random.usize(..4)].into(),
                6 | 7 => model.record_probe_result(ordinal, Err(RoleProbeError::NoResponse)),
                8..12 => model.record_probe_result(
                    ordinal,
                    build_probe_result(
                        roles[random.usize(..4)],
                        random.bool().then(|| random.u64(..3)),
                    ),
                ),
                _ => {}
            }
        }
        let group = model.apply_role_labels();
        let result = reconcile_replica_group(&group, &ReplicaGroupContext::default());
        let is_deleted = |pod: &&DatabaseInstance| {
            result
                .mutations
                .iter()
                .any(|mutation| mutation.kind == api::POD && mutation.name == pod.name())
        };
        let (deleted, remaining): (Vec<_>, Vec<_>) = group.instances.iter().partition(is_deleted);
        assert!(
            deleted
                .iter()
                .all(|pod| !pod.is_updated && !pod.is_terminating),
            "seed {seed}"
        );
        let serving: Vec<_> = deleted
            .iter()
            .filter(|pod| pod.is_role_confirmed || (pod.is_ready && pod.role.is_some()))
            .collect();
        if serving.is_empty() {
            continue;
        }
        deletion_count += 1;
        assert!(result.is_disruptive, "seed {seed}");
        assert!(
            remaining.iter().all(|pod| pod.is_role_confirmed)
                && group.instances.len() == converged_model.pods.len(),
            "seed {seed}"
        );
        let voter_count = group.instances.iter().filter(|pod| pod.is_voter()).count();
        let remaining_voter_count = remaining.iter().filter(|pod| pod.is_voter()).count();
        assert!(
            remaining_voter_count * 2 > voter_count
                || (voter_count <= 2 && voter_count - remaining_voter_count <= 1),
            "seed {seed}: only {remaining_voter_count} of {voter_count} voters remain"
        );
        assert!(
            !serving.iter().any(|pod| pod.is_leader()) || voter_count == 1,
            "seed {seed}: the leader was deleted without a switchover"
        );
    }
    assert!(
        deletion_count > 200,
        "only {deletion_count} states caused a deletion"
    );
}

#[test]
fn reconcile_runs_each_action_once_in_order_across_interruptions() {
    for seed in 0..24 {
        let mut random = fastrand::Rng::with_seed(seed);
        let mut model =
            SimulatedGroup::new(3, UPDATE_STRATEGIES[random.usize(..3)], &MEMBERSHIP_ACTIONS);
        let mut run_with_interruptions = |model: &mut SimulatedGroup| {
            for _ in 0..random.usize(..250) {
                match random.u8(..20) {
                    0 => model.probe_results = ProbeResults::default(),
                    1 => {
                        model.record_probe_result(random.i32(0..5), Err(RoleProbeError::NoResponse))
                    }
                    2..4 => _ = model.send_mutations(),
                    4..6 => model.run_jobs(),
                    6..9 => model.probe_all_pods(),
                    9..14 => {
                        for ordinal in (0..5).filter(|_| random.bool()) {
                            model.advance_pod(ordinal);
                        }
                    }
                    _ => model.reconcile_group(),
                }
            }
            model.run_until_idle();
            assert_eq!(model.status.phase, ComponentPhase::Running, "seed {seed}");
            std::mem::take(&mut model.log).join(", ")
        };
        model.spec["replicas"] = 5.into();
        let expected_joins = "member-join db-3, log-sync db-3, promote db-3, \
                     member-join db-4, log-sync db-4, promote db-4";
        assert_eq!(
            run_with_interruptions(&mut model),
            expected_joins,
            "seed {seed}"
        );

        model.leader = 3;
        model.spec["replicas"] = 3.into();
        model.probe_all_pods();
        assert_eq!(
            run_with_interruptions(&mut model),
            "switchover db-0, member-leave db-4, member-leave db-3",
            "seed {seed}"
        );
        assert_eq!(model.status.retained_pvcs, ["data-db-3", "data-db-4"]);

        model.increment_revision();
        assert_eq!(
            run_with_interruptions(&mut model),
            "delete db-1, delete db-2, switchover db-1, delete db-0",
            "seed {seed}"
        );
    }
}

#[test]
fn scale_out_blocks_on_failed_join_and_reverts_with_replica_count() {
    let mut model = SimulatedGroup::new(3, "Serial", &MEMBERSHIP_ACTIONS);
    model.failing_job_prefix = "log-sync";
    model.spec["replicas"] = 5.into();
    model.run_until_idle();
    assert_eq!(
        (model.pods.len(), model.status.phase),
        (4, ComponentPhase::Abnormal)
    );
    model.spec["replicas"] = 3.into();
    model.run_until_idle();
    assert_eq!(
        model.log,
        ["member-join db-3", "log-sync db-3", "member-leave db-3"]
    );
    assert_eq!(
        (model.pods.len(), model.status.phase),
        (3, ComponentPhase::Running)
    );
}

#[test]
fn scaling_blocks_on_stale_votes_or_stale_data() {
    let mut model = create_serial_group(3);
    model.spec["replicas"] = 1.into();
    model.run_until_idle();
    assert!(model.pods.len() == 3 && model.status.message.contains("memberLeaveAction"));

    let mut model = SimulatedGroup::new(4, "Serial", &MEMBERSHIP_ACTIONS);
    model.spec["setsStaleDataAside"] = false.into();
    for replicas in [3, 4] {
        model.spec["replicas"] = replicas.into();
        model.run_until_idle();
    }
    assert!(model.pods.len() == 3 && model.status.message.contains("PVC data-db-3"));
    model.pvcs.pop();
    model.run_until_idle();
    assert_eq!(
        (model.pods.len(), model.status.phase),
        (4, ComponentPhase::Running)
    );
}

#[test]
fn scale_to_zero_preserves_member_count() {
    let mut model = SimulatedGroup::new(3, "Serial", &MEMBERSHIP_ACTIONS);
    model.spec["replicas"] = 0.into();
    model.run_until_idle();
    assert_eq!(
        (
            model.status.phase,
            model.status.retained_pvcs.len(),
            model.log.len()
        ),
        (ComponentPhase::Stopped, 3, 0)
    );
    model.spec["replicas"] = 2.into();
    model.run_until_idle();
    assert_eq!(model.log, ["member-leave db-2"]);
}

#[test]
fn switchover_verifies_roles_and_rejects_invalid_candidates() {
    let mut model = create_serial_group(3);
    let switch_over = |model: &mut SimulatedGroup, candidate: &str| {
        model.run_operation(json!({"type": "Switchover", "candidate": candidate}))
    };
    for absent in ["db-3", "db-01", "other-1"] {
        assert_eq!(
            switch_over(&mut model, absent),
            Err(format!("{absent:?} is not one of the 3 pods of db"))
        );
    }
    assert_eq!(
        switch_over(&mut model, "db-0"),
        Ok("db-0 is already the leader".into())
    );
    let id =
        model.submit_request(json!({"database": "a", "type": "Switchover", "candidate": "db-1"}));
    model.record_probe_result(1, build_probe_result("learner", None));
    model.reconcile_repeatedly(2);
    assert_eq!(
        model.get_outcome(&id),
        Err("candidate db-1 is not a voter".into())
    );
    assert_eq!(model.log, [""; 0]);

    model.is_switchover_noop = true;
    assert!(
        switch_over(&mut model, "db-2")
            .unwrap_err()
            .ends_with("succeeded, but the leader did not change")
    );
    assert_eq!(model.status.phase, ComponentPhase::Running);
    model.is_switchover_noop = false;
    assert_eq!(
        switch_over(&mut model, "db-2"),
        Ok("db-2 is the leader".into())
    );
}

#[test]
fn operation_fails_at_deadline() {
    let mut model = create_serial_group(2);
    let id = model.submit_request(
        json!({"database": "a", "type": "Backup", "backup": "b", "timeoutSeconds": 5}),
    );
    model.reconcile_repeatedly(6);
    model.now += jiff::SignedDuration::from_secs(6);
    model.reconcile_repeatedly(2);
    assert_eq!(
        model.get_outcome(&id),
        Err("timed out: creating backup b".into())
    );
    assert!(model.jobs.is_empty());
    assert_eq!(
        model.run_operation(json!({"type": "Restore", "backup": "b"})),
        Err("backup b is incomplete".into())
    );
}

#[test]
fn switchover_failure_after_deadline_does_not_block_group() {
    let mut model = create_serial_group(2);
    let id =
        model.submit_request(json!({"database": "a", "type": "Switchover", "timeoutSeconds": 5}));
    model.reconcile_repeatedly(3);
    model.now += jiff::SignedDuration::from_secs(6);
    model.reconcile_group();
    assert!(model.get_outcome(&id).is_err());
    model.failing_job_prefix = "switchover";
    model.run_until_idle();
    assert_eq!(
        (model.log.len(), model.status.phase),
        (1, ComponentPhase::Running)
    );
}

#[test]
fn restart_replaces_pods_in_update_order() {
    let mut model = create_serial_group(2);
    assert_eq!(
        model.run_operation(json!({"type": "Restart"})),
        Ok("restarted 2 pods of db".into())
    );
    assert_eq!(model.log, ["delete db-1", "switchover db-1", "delete db-0"]);
}

#[test]
fn backup_and_restore_reject_implicit_overwrite() {
    let mut model = create_serial_group(2);
    let backup = json!({"type": "Backup", "backup": "b"});
    let restore = json!({"type": "Restore", "backup": "b"});
    assert_eq!(
        model.run_operation(backup.clone()),
        Ok("backup b is in PVC backup.b.db".into())
    );
    assert!(
        model
            .run_operation(backup)
            .unwrap_err()
            .contains("already a backup named b")
    );
    model.context.has_data = Some(true);
    assert!(
        model
            .run_operation(restore.clone())
            .unwrap_err()
            .contains("requires spec.overwrite")
    );
    model.context.has_data = None;
    model.submit_request(json!({"database": "a", "type": "Restore", "backup": "b"}));
    model.run_until_idle();
    assert_eq!(model.log, ["backup db-0"]);

    model.context.has_data = Some(false);
    model.run_operation(restore.clone()).unwrap();
    model.spec["hasData"] = json!([]);
    assert!(
        model
            .run_operation(restore)
            .unwrap_err()
            .contains("may contain data")
    );
    assert_eq!(model.log, ["backup db-0", "restore db-0"]);
}

#[test]
fn snapshot_backup_orders_leader_last_and_restores_each_pvc() {
    let mut model = create_serial_group(2);
    let backup = json!({"type": "Backup", "backup": "b", "method": "Snapshot"});
    assert_eq!(
        model.run_operation(backup.clone()),
        Err("the member does not serve VolumeSnapshots".into())
    );
    model.context.supports_snapshots = true;
    model.run_operation(backup).unwrap();
    let names: Vec<_> = model
        .backups
        .iter()
        .map(|snapshot| snapshot.name())
        .collect();
    assert_eq!(names, ["backup.b.data-db-1", "backup.b.data-db-0"]);
    model
        .run_operation(json!({"type": "Restore", "backup": "b", "overwrite": true}))
        .unwrap();
    for pvc in &model.pvcs {
        assert_eq!(
            pvc["spec"]["dataSource"]["name"],
            format!("backup.b.{}", pvc.name())
        );
    }
}

#[test]
fn switchover_job_has_leader_variables_and_no_component_label() {
    let mut model = SimulatedGroup::new(2, "Serial", &[]);
    model.spec["switchoverWithCandidate"] = json!({"image": "tools", "command": ["move"]});
    let pod_labels = &mut model.stateful_set["spec"]["template"]["metadata"]["labels"];
    json_patch::merge(pod_labels, &json!({COMPONENT: "db", INSTANCE: "a"}));
    model.stateful_set["spec"]["template"]["spec"]["containers"][0]["env"] =
        json!([{"name": "OWN", "value": "1"}]);
    model.submit_request(json!({"database": "a", "type": "Switchover", "candidate": "db-1"}));
    model.reconcile_repeatedly(3);
    let job = &model.jobs[0];
    let pod = &job["spec"]["template"];
    assert_eq!(
        (job.name(), pod.get_label(COMPONENT)),
        ("db-1-0-switchover", None)
    );
    let env = pod["spec"]["containers"][0]["env"]
        .as_array()
        .unwrap()
        .iter();
    let env: Value = env
        .map(|variable| {
            (
                variable["name"].as_str().unwrap(),
                variable["value"].clone(),
            )
        })
        .collect();
    assert_eq!(env["KB_CONSENSUS_LEADER_POD_FQDN"], "db-0.db-headless");
    assert_eq!(
        (&env["KB_SWITCHOVER_CANDIDATE_NAME"], &env["OWN"]),
        (&json!("db-1"), &json!("1"))
    );
}

#[test]
fn database_status_is_running_only_when_all_members_are_current() {
    let mut model = create_serial_group(3);
    model.stateful_set["status"]["availableReplicas"] = 3.into();
    let running = observe_replica_group(&model.stateful_set).unwrap();
    model.spec["volumes"][0]["size"] = "2Gi".into();
    let edited = observe_replica_group(&model.observe_group().stateful_set_json).unwrap();
    assert_eq!(
        (running.health, edited.health),
        (ResourceHealth::Healthy, ResourceHealth::Unhealthy)
    );

    let build_item = |cluster, is_current, observed_status| AggregatedStatusItem {
        cluster,
        is_current,
        observed_status,
    };
    for (other, phase, ready) in [
        (build_item("b", true, Some(&running)), "Running", 6),
        (build_item("b", false, Some(&running)), "Updating", 6),
        (build_item("b", true, Some(&edited)), "Updating", 6),
        (build_item("b", false, None), "Unknown", 3),
    ] {
        let summary = aggregate_database_status(&[build_item("a", true, Some(&running)), other]);
        assert_eq!(
            (&summary["phase"], &summary["readyReplicas"]),
            (&json!(phase), &json!(ready))
        );
        assert_eq!(
            (
                &summary["members"][0]["phase"],
                &summary["members"][1]["phase"]
            ),
            (&json!("Running"), &json!(phase))
        );
    }
}
