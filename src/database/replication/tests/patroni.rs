//! Groups whose pods write their own role labels, and rejected configurations.

use super::*;

fn create_patroni_group() -> SimulatedGroup {
    let mut model = create_serial_group(3);
    model.spec["workloadType"] = "Replication".into();
    model.spec["probe"]["handler"] = "patroni".into();
    model
}

fn set_role_label(model: &mut SimulatedGroup, ordinal: i32, role: &str) {
    model.pods.get_mut(&ordinal).unwrap()["metadata"]["labels"][ROLE] = role.into();
}

fn set_config_hash(model: &mut SimulatedGroup, hash: &str) {
    model.spec["reloads"] = json!([{
        "configMap": "c", "container": "main", "mountPath": "/c", "command": ["reload"], "hash": hash,
    }]);
}

/// Stores the outcome of a reload command that printed `output` in pod `ordinal`.
fn record_reload(model: &mut SimulatedGroup, ordinal: i32, output: &str) {
    let group = model.observe_group();
    let loaded_patch = build_config_loaded_patch(&group, group.find_instance(ordinal).unwrap());
    let mutation = build_config_rejected_patch(&loaded_patch, output).unwrap_or(loaded_patch);
    let MutationAction::Patch(patch) = mutation.action else {
        panic!("expected a patch, got {mutation:?}");
    };
    json_patch::merge(model.pods.get_mut(&ordinal).unwrap(), &patch);
}

#[test]
fn operator_writes_no_role_label_and_waits_until_the_labels_match_the_probes() {
    let mut model = create_patroni_group();
    model.leader = 1;
    model.probe_all_pods();
    model.reconcile_group();
    assert_eq!(model.list_labelled_leaders(), [0]);
    assert!(!model.status.ready);

    set_role_label(&mut model, 0, "follower");
    set_role_label(&mut model, 1, "leader");
    model.reconcile_group();
    assert_eq!(model.status.phase, ComponentPhase::Running);
    assert_eq!(model.status.pods[0].name, "db-1");
}

#[test]
fn label_that_lags_behind_a_role_change_is_no_failure() {
    let mut model = create_patroni_group();
    let pod = model.pods.get_mut(&0).unwrap();
    pod["status"]["conditions"][0]["lastTransitionTime"] = json!(model.now);
    model.now += jiff::SignedDuration::from_hours(1);
    model.leader = 1;
    set_role_label(&mut model, 1, "leader");
    let patch = json!({"metadata": {"labels": {ROLE: null}}});
    json_patch::merge(model.pods.get_mut(&0).unwrap(), &patch);
    model.probe_all_pods();
    model.reconcile_group();
    assert_eq!(model.status.phase, ComponentPhase::Updating);
}

#[test]
fn stale_label_of_an_unreachable_leader_is_ignored() {
    let mut model = create_patroni_group();
    set_role_label(&mut model, 1, "leader");
    model.record_probe_result(1, build_probe_result("leader", None));
    model.record_probe_result(0, Err(RoleProbeError::Unreachable("no route".into())));
    let mut group = model.observe_group();
    assign_roles(&mut group, &model.probe_results);
    assert_eq!(group.find_healthy_leader().unwrap().name(), "db-1");
    assert_eq!(group.state.leader.as_deref(), Some("db-1"));
}

#[test]
fn update_stops_at_the_first_pod_that_rejects_the_configuration() {
    let mut model = create_patroni_group();
    set_config_hash(&mut model, "invalid");
    model.increment_revision();
    model.run_until(|model| {
        model
            .pods
            .get(&1)
            .is_some_and(|pod| pod.get_label(ROLE).is_none())
    });
    set_role_label(&mut model, 1, "follower");
    model.run_until(|model| model.status.message == "reloading the configuration of db-1");

    record_reload(
        &mut model,
        1,
        "secret\ninvalid configuration: no\u{1b} library\n",
    );
    model.reconcile_repeatedly(3);
    assert_eq!(model.log, ["delete db-1"]);
    assert_eq!(
        (model.status.phase, model.status.ready),
        (ComponentPhase::Abnormal, false)
    );
    assert_eq!(
        model.status.message,
        "db-1 rejected the configuration: no  library"
    );

    set_config_hash(&mut model, "valid");
    record_reload(&mut model, 1, "server signaled");
    model.reconcile_repeatedly(3);
    assert_eq!(model.log, ["delete db-1", "delete db-2"]);
}

#[test]
fn update_by_a_member_controller_waits_for_the_first_pod_to_validate() {
    let mut model = create_serial_group(3);
    model.stateful_set["metadata"]["labels"][crate::database::render::labels::CONTROLLER] =
        "db".into();
    set_config_hash(&mut model, "invalid");
    model.increment_revision();
    model.run_until(|model| model.status.message == "reloading the configuration of db-1");
    record_reload(&mut model, 1, "invalid configuration: unknown parameter");
    model.reconcile_repeatedly(3);
    assert_eq!(model.log, ["delete db-1"]);
    assert_eq!(model.status.phase, ComponentPhase::Abnormal);
}

#[test]
fn scale_in_waits_for_the_reload_that_ends_strict_mode() {
    let mut model = create_patroni_group();
    model.spec["replicas"] = 1.into();
    set_config_hash(&mut model, "one replica");
    model.reconcile_repeatedly(3);
    assert_eq!(model.stateful_set["spec"]["replicas"], 3);
    for ordinal in 0..3 {
        record_reload(&mut model, ordinal, "");
    }
    model.reconcile_group();
    assert_eq!(model.stateful_set["spec"]["replicas"], 1);
}
