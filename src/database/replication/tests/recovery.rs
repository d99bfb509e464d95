//! Starting a group on retained PVCs.

use super::*;

/// Returns a halted group whose volumes have `reports`, applied again with `replicas`.
fn recreate_group(workload_type: &str, replicas: i32, reports: &[&'static str]) -> SimulatedGroup {
    let mut model = create_serial_group(reports.len().try_into().unwrap());
    model.spec["workloadType"] = workload_type.into();
    model.spec["replicas"] = replicas.into();
    model.volume_reports = (0..).zip(reports.iter().copied()).collect();
    model.leader = -1;
    model.recreate_stateful_set();
    model
}

#[test]
fn recovery_stores_last_leader_before_starting_pods() {
    for (workload_type, replicas, reports, expected_leader, expected_pod_count, lost_pods) in [
        // PostgreSQL: only the primary's volume names a leader.
        (
            "Replication",
            2,
            &["empty", "data 2 db-1"][..],
            Some("db-1"),
            2,
            "",
        ),
        (
            "Replication",
            2,
            &["empty", "data 0"],
            Some("db-1"),
            2,
            "db-0",
        ),
        (
            "Replication",
            3,
            &["data 1 db-0", "data 2", "empty"],
            Some("db-0"),
            3,
            "db-2",
        ),
        (
            "Replication",
            1,
            &["data 2", "data 2 db-1"],
            Some("db-1"),
            2,
            "",
        ),
        // Redis: every volume names a leader.
        (
            "Replication",
            3,
            &["empty", "data 0 db-0", "data 0 db-0"],
            Some("db-0"),
            3,
            "db-0",
        ),
        (
            "Replication",
            3,
            &["empty", "data 0 db-0", "data 1 db-2"],
            Some("db-2"),
            3,
            "",
        ),
        (
            "Replication",
            2,
            &["data 0 db-1", "data 0 db-1", "data 5 db-0"],
            Some("db-1"),
            2,
            "",
        ),
        (
            "Replication",
            2,
            &["empty", "empty", "data 0 db-0"],
            Some("db-0"),
            3,
            "db-0, db-1",
        ),
        // etcd needs a majority.
        (
            "Consensus",
            3,
            &["empty", "data 0", "data 0"],
            Some("db-1"),
            3,
            "",
        ),
        (
            "Consensus",
            3,
            &["empty", "empty", "data 0"],
            Some("db-2"),
            3,
            "db-0, db-1",
        ),
        // An unknown directory layout, and unused volumes.
        ("Replication", 2, &["empty", "data"], Some("db-1"), 2, ""),
        ("Replication", 2, &["data", "data"], None, 2, ""),
        ("Replication", 2, &["empty", "empty"], None, 2, ""),
    ] {
        let mut model = recreate_group(workload_type, replicas, reports);
        model.run_until(|model| !ReplicaGroupState::is_stopped(&model.stateful_set));
        assert_eq!(model.stateful_set["spec"]["replicas"], 0, "{reports:?}");
        let variables = get_leader_variables(&model.stateful_set)
            .unwrap()
            .unwrap_or_default();
        assert_eq!(
            variables["KB_LEADER"].as_str(),
            expected_leader,
            "{reports:?}"
        );

        model.run_until_idle();
        assert_eq!(model.pods.len(), expected_pod_count, "{reports:?}");
        assert_eq!(
            model.status.phase == ComponentPhase::Failed,
            !lost_pods.is_empty(),
            "{reports:?}"
        );
        let message = &model.status.message;
        assert!(
            lost_pods.is_empty() || message.contains(&format!("the data of {lost_pods} is lost")),
            "{message}"
        );

        model.spec["replicas"] = expected_pod_count.into();
        model.leader = 1;
        model.run_until_idle();
        assert_eq!(
            (model.status.phase, model.jobs.len()),
            (ComponentPhase::Running, 0),
            "{reports:?}"
        );
    }
}

#[test]
fn recovery_blocks_single_empty_instance_when_another_pvc_has_data() {
    let recreated = recreate_group("Replication", 1, &["empty", "data 0"]);
    let mut scaled_down = recreate_group("Replication", 2, &["empty", "data 0"]);
    scaled_down.leader = 0;
    scaled_down.run_until_idle();
    scaled_down.leader = -1;
    scaled_down.pods.remove(&0);
    scaled_down.spec["replicas"] = 1.into();
    scaled_down.reconcile_group();
    for mut model in [recreated, scaled_down] {
        model.run_until_idle();
        assert_eq!(
            (model.pods.len(), model.status.phase),
            (0, ComponentPhase::Failed)
        );
        assert!(
            model
                .status
                .message
                .contains("db-0 is empty and that of db-1 contains data"),
            "{}",
            model.status.message
        );
        model.spec["replicas"] = 2.into();
        model.run_until_idle();
        assert_eq!(model.pods.len(), 2);
    }
}

#[test]
fn recovery_starts_no_pod_while_inspection_fails() {
    for (failing_job_prefix, report, cause) in [
        ("inspect db-1", "data", "failed (Test)"),
        ("", "", "wrote no report"),
    ] {
        let mut model = recreate_group("Replication", 2, &["empty", report]);
        model.failing_job_prefix = failing_job_prefix;
        model.run_until_idle();
        assert!(
            model.pods.is_empty() && model.status.message.contains(cause),
            "{}",
            model.status.message
        );
        model.failing_job_prefix = "";
        model.volume_reports.remove(&1);
        model.jobs.clear();
        model.run_until_idle();
        assert_eq!(model.pods.len(), 2);
    }
}

#[test]
fn needs_inspection_only_for_pvcs_that_may_contain_data() {
    let bound_pvc = json!({"status": {"phase": "Bound"}});
    let orphaned_pod = json!({"metadata": {"name": "orphan-0"}});
    for (pods, pvc, expected) in [
        (vec![], bound_pvc.clone(), true),
        (
            vec![],
            json!({"spec": {"dataSource": {}}, "status": {"phase": "Pending"}}),
            true,
        ),
        (vec![], json!({"status": {"phase": "Pending"}}), false),
        (vec![orphaned_pod], bound_pvc, false),
    ] {
        let pods = decode_observed_objects(&pods).unwrap();
        let pvcs = [decode_observed_object(&pvc).unwrap()];
        assert_eq!(needs_inspection(&pods, &pvcs), expected, "{pvc}");
    }
}
