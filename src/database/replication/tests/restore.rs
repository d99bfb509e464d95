//! Offline restores that fail.

use super::*;

fn create_backed_up_group(method: &str) -> SimulatedGroup {
    let mut model = create_serial_group(2);
    model.spec["restoreOffline"] = true.into();
    model.context.supports_snapshots = true;
    model
        .run_operation(json!({"type": "Backup", "backup": "b", "method": method}))
        .unwrap();
    model.log.clear();
    model
}

fn build_restore_request() -> Value {
    json!({"database": "a", "type": "Restore", "backup": "b", "overwrite": true})
}

/// Advances the clock past the deadline of the operation `id` before any pod or Job advances.
fn expire_operation(model: &mut SimulatedGroup, id: &str) {
    model.now += jiff::SignedDuration::from_hours(2);
    model.reconcile_repeatedly(2);
    assert!(model.get_outcome(id).is_err());
    model.run_until_idle();
    assert_eq!(model.status.phase, ComponentPhase::Running);
}

#[test]
fn restore_stages_all_pods_before_install_and_reverts_on_failure() {
    for (failing_job_prefix, expected_jobs) in [
        ("", "restore db-0, restore db-1, install db-0, install db-1"),
        ("restore db-0", "restore db-0"),
        ("restore db-1", "restore db-0, restore db-1"),
        (
            "install db-0",
            "restore db-0, restore db-1, install db-0, revert db-0",
        ),
        (
            "install db-1",
            "restore db-0, restore db-1, install db-0, install db-1, revert db-1, revert db-0",
        ),
    ] {
        let mut model = create_backed_up_group("Job");
        model.failing_job_prefix = failing_job_prefix;
        assert_eq!(
            model.run_operation(build_restore_request()).is_ok(),
            failing_job_prefix.is_empty()
        );
        assert_eq!(
            model.log.join(", "),
            format!("{expected_jobs}, rm db-0, rm db-1")
        );
        assert_eq!(
            model.status.phase,
            ComponentPhase::Running,
            "{failing_job_prefix}"
        );
    }
}

#[test]
fn restore_fails_before_deadline_on_unschedulable_job() {
    let mut model = create_backed_up_group("Job");
    let id = model.submit_request(build_restore_request());
    model.run_until(|model| model.log.len() == 1 && model.jobs.len() == 2);
    let unschedulable = json!({
        "type": "PodScheduled", "reason": "Unschedulable", "message": "no node",
        "lastTransitionTime": model.now,
    });
    let metadata = json!({"ownerReferences": [{"name": model.jobs[1].name()}]});
    model
        .job_pods
        .push(json!({"metadata": metadata, "status": {"conditions": [unschedulable]}}));
    model.now += jiff::SignedDuration::from_secs(121);
    model.reconcile_repeatedly(2);
    assert!(
        model
            .get_outcome(&id)
            .unwrap_err()
            .ends_with("scheduled: no node")
    );
    model.run_until_idle();
    assert_eq!(model.status.phase, ComponentPhase::Running);
}

/// Starts a restore whose placement Job for pod 1 has been unschedulable with `message`.
fn start_restore_with_unschedulable_placement(message: &str) -> (SimulatedGroup, String) {
    let mut model = create_backed_up_group("Job");
    for pvc in &mut model.pvcs {
        pvc["status"] = json!({"phase": "Bound"});
    }
    let id = model.submit_request(build_restore_request());
    model.run_until(|model| model.log == ["placement db-0"] && model.jobs.len() == 2);
    let pod_spec = &model.jobs[1]["spec"]["template"]["spec"];
    let claims = crate::api::object::as_items(&pod_spec["volumes"]).iter();
    let claims: Value = claims
        .map(|volume| volume["persistentVolumeClaim"]["claimName"].clone())
        .collect();
    assert_eq!(claims, json!(["data-db-1", "backup.b.db"]));
    assert_eq!(pod_spec["containers"][0]["volumeMounts"], json!([]));
    let unschedulable = json!({
        "type": "PodScheduled", "reason": "Unschedulable", "message": message,
        "lastTransitionTime": model.now,
    });
    let metadata = json!({"ownerReferences": [{"name": model.jobs[1].name()}]});
    model
        .job_pods
        .push(json!({"metadata": metadata, "status": {"conditions": [unschedulable]}}));
    model.now += jiff::SignedDuration::from_secs(21);
    model.reconcile_repeatedly(2);
    (model, id)
}

#[test]
fn restore_rejects_volumes_in_different_zones_before_stopping_pods() {
    let (mut model, id) = start_restore_with_unschedulable_placement("no available volume zone");
    assert_eq!(
        model.get_outcome(&id).unwrap_err(),
        "no node can mount the PVCs data-db-1 and backup.b.db together, so nothing was changed: no \
         available volume zone"
    );
    let pods = model.pods.clone();
    model.run_until_idle();
    assert_eq!(model.log, ["placement db-0"]);
    assert_eq!((model.pods, pods.len()), (pods, 2));
}

#[test]
fn restore_proceeds_if_running_pods_leave_no_resources_for_placement_job() {
    let (mut model, id) = start_restore_with_unschedulable_placement("1 Insufficient cpu");
    model.run_until_idle();
    model.get_outcome(&id).unwrap();
}

#[test]
fn restore_reverts_only_before_group_serves() {
    let mut model = create_backed_up_group("Job");
    let id = model.submit_request(build_restore_request());
    model.run_until(|model| model.log.len() == 4);
    expire_operation(&mut model, &id);
    assert_eq!(model.log[4..6], ["revert db-1", "revert db-0"]);

    let mut model = create_backed_up_group("Job");
    let id = model.submit_request(build_restore_request());
    model.run_until(|model| model.log.len() == 4 && model.list_labelled_leaders() == [0]);
    model.pods.clear();
    expire_operation(&mut model, &id);
    assert_eq!(model.log[4..], ["rm db-0", "rm db-1"]);
}

#[test]
fn snapshot_restore_recreates_pvcs_from_rollback_snapshots_on_failure() {
    let mut model = create_backed_up_group("Snapshot");
    let id = model.submit_request(build_restore_request());
    model.run_until(|model| model.pvcs.is_empty());
    assert_eq!(model.backups.len(), 4);
    expire_operation(&mut model, &id);
    assert_eq!((model.pvcs.len(), model.backups.len()), (2, 2));
    for pvc in &model.pvcs {
        let source = pvc["spec"]["dataSource"]["name"].as_str().unwrap();
        assert!(
            source.starts_with("backup.before-restore-") && source.ends_with(pvc.name()),
            "{source}"
        );
    }
}

#[test]
fn snapshot_restore_resets_patroni_store_before_pods_start() {
    let mut model = create_backed_up_group("Snapshot");
    model.spec["probe"]["handler"] = "patroni".into();
    model.submit_request(build_restore_request());
    model.run_until(|model| !model.log.is_empty());
    let expected = ["sync", "config", "leader"].map(|key| format!("patch db-patroni-{key}"));
    assert_eq!(model.log, expected);
    assert_eq!((model.pods.len(), model.pvcs.len()), (0, 2));
}

#[test]
fn revert_retains_unreplaced_pvcs() {
    let mut model = create_backed_up_group("Snapshot");
    let id = model.submit_request(build_restore_request());
    model.run_until(|model| {
        model
            .decode_state()
            .rollback
            .is_some_and(|rollback| rollback.changed_pod_count > 0)
    });
    let pvcs = model.pvcs.clone();
    expire_operation(&mut model, &id);
    assert_eq!(model.pvcs, pvcs);
}

#[test]
fn partially_restored_group_starts_only_after_complete_restore() {
    let mut model = create_backed_up_group("Job");
    let id = model.submit_request(build_restore_request());
    let state =
        json!({"members": 2, "stop": "Torn", "operation": {"id": id, "begun": true, "done": 1}});
    model.stateful_set["metadata"]["annotations"][labels::STATE] = state.to_string().into();
    model.stateful_set["spec"]["replicas"] = 0.into();
    model.run_until_idle();
    model.failing_job_prefix = "install db-1";
    model.run_operation(build_restore_request()).unwrap_err();
    assert_eq!(
        (model.pods.len(), model.status.phase),
        (0, ComponentPhase::Failed)
    );
    model.failing_job_prefix = "";
    model.run_operation(build_restore_request()).unwrap();
    assert_eq!(model.status.phase, ComponentPhase::Running);
}
