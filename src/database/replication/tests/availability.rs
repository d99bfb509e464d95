//! Replication lag, the phases of a degraded group, and repeated configuration keys.

use super::*;
use crate::database::render::RoleProbeHandler;

fn create_replication_group() -> SimulatedGroup {
    let mut model = create_serial_group(3);
    model.spec["workloadType"] = "Replication".into();
    model.spec["probe"]["handler"] = "postgres".into();
    model
}

/// Records the output of PostgreSQL's probe for each pod, and reconciles.
fn record_outputs(model: &mut SimulatedGroup, outputs: [&str; 3]) {
    for (ordinal, output) in (0..).zip(outputs) {
        let observations = parse_probe_output(&RoleProbeHandler::Postgres, output).unwrap();
        model.record_probe_result(ordinal, Ok(observations));
    }
    model.reconcile_group();
}

fn list_lags(model: &SimulatedGroup) -> Vec<Option<u64>> {
    let mut pods = model.status.pods.clone();
    pods.sort_by(|a, b| a.name.cmp(&b.name));
    pods.iter().map(|pod| pod.lag).collect()
}

#[test]
fn lag_is_relative_to_the_previous_position_of_the_leader() {
    let mut model = create_replication_group();
    record_outputs(&mut model, ["leader|100", "follower|90|t", "follower|40|t"]);
    assert_eq!(list_lags(&model), [None; 3]);
    record_outputs(
        &mut model,
        ["leader|200", "follower|190|t", "follower|40|t"],
    );
    assert_eq!(list_lags(&model), [None, Some(0), Some(60)]);
    assert_eq!(model.status.lag_unit, "bytes");
    assert_eq!(model.status.phase, ComponentPhase::Running);

    let status = model.status.clone();
    model.probe_results = Default::default();
    record_outputs(
        &mut model,
        ["leader|200", "follower|200|t", "follower|40|t"],
    );
    assert_eq!(model.status, status, "a restart must not change the status");
}

#[test]
fn disconnected_followers_make_the_group_abnormal_then_not_redundant() {
    let mut model = create_replication_group();
    for (followers, expected) in [
        (["follower|1|t", "follower|1|f"], ComponentPhase::Abnormal),
        (
            ["follower|1|f", "follower|1|f"],
            ComponentPhase::NoRedundancy,
        ),
    ] {
        record_outputs(&mut model, ["leader|1", followers[0], followers[1]]);
        assert_eq!((model.status.phase, model.status.ready), (expected, false));
        assert!(
            model
                .status
                .message
                .ends_with("is not replicating from the leader")
        );
    }
    record_outputs(&mut model, ["leader|1", "follower|1|t", "follower|1|t"]);
    assert_eq!(model.status.phase, ComponentPhase::Running);
}

#[test]
fn lost_pod_is_reported_by_its_effect_on_the_quorum() {
    for (replicas, ordinal, expected) in [
        (3, 0, ComponentPhase::NoLeader),
        (3, 1, ComponentPhase::NoRedundancy),
        (5, 1, ComponentPhase::Updating),
    ] {
        let mut model = create_serial_group(replicas);
        set_pod_status(model.pods.get_mut(&ordinal).unwrap(), PodState::Stopped);
        model.reconcile_group();
        assert_eq!(model.status.phase, expected, "pod {ordinal} of {replicas}");
    }
}

#[test]
fn switchover_of_an_update_is_not_reported_as_no_leader() {
    let mut model = create_serial_group(3);
    model.increment_revision();
    model.run_until(|model| {
        let phase = model.status.phase;
        assert_ne!(phase, ComponentPhase::NoLeader);
        phase == ComponentPhase::Running
    });
    assert!(
        model
            .log
            .iter()
            .any(|entry| entry.starts_with("switchover"))
    );
}

#[test]
fn data_lost_termination_message_fails_the_group() {
    let mut model = create_serial_group(1);
    let pod = model.pods.get_mut(&0).unwrap();
    set_pod_status(pod, PodState::Stopped);
    pod["status"]["containerStatuses"][0]["lastState"] =
        json!({"terminated": {"message": "DataLost\n"}});
    model.reconcile_group();
    assert_eq!(model.status.phase, ComponentPhase::Failed);
    assert!(model.status.message.starts_with("the data of db-0 is lost"));
}

#[test]
fn backup_error_of_the_leader_is_abnormal_but_ready() {
    let mut model = create_replication_group();
    let leader = "leader|1\n\npennant-backup:{\"archivedUntil\":\"2027-01-01T00:00:00Z\",\"error\":\"denied\"}";
    record_outputs(
        &mut model,
        [leader, "follower|1|t", "follower|1|t\npennant-backup:{"],
    );
    let status = &model.status;
    assert_eq!(
        (status.phase, status.ready, &*status.message),
        (ComponentPhase::Abnormal, true, "denied")
    );
    assert_eq!(
        json!(status.backup)["archivedUntil"],
        "2027-01-01T00:00:00Z"
    );
}

#[test]
fn redis_probe_reports_offset_and_link_state() {
    let output =
        "role:slave\r\nmaster_link_status:down\r\nslave_repl_offset:7\r\nmaster_repl_offset:9\r\n";
    let report = &parse_probe_output(&RoleProbeHandler::Redis, output).unwrap()[0].report;
    assert_eq!((report.position, report.is_disconnected), (Some(7), true));
}

#[test]
fn repeated_keys_restart_the_group_after_an_edit_but_not_after_a_hub_upgrade() {
    let mut model = create_serial_group(1);
    let mut count_restarts = |files: &str, repeated_keys: Option<&str>| {
        model.spec["reloads"] = json!([
            {"configMap": "c", "container": "main", "mountPath": "/", "command": [], "hash": files},
        ]);
        model.spec["repeatedKeysHash"] = json!(repeated_keys);
        model.log.clear();
        model.run_until_idle();
        model
            .log
            .iter()
            .filter(|entry| *entry == "delete db-0")
            .count()
    };
    assert_eq!(count_restarts("1", None), 0);
    assert_eq!(count_restarts("1", Some("a")), 0, "the hub was upgraded");
    assert_eq!(count_restarts("2", Some("a")), 0, "a dynamic key changed");
    assert_eq!(count_restarts("3", Some("b")), 1, "an occurrence changed");
    assert_eq!(count_restarts("4", None), 1, "an occurrence was removed");
    assert_eq!(count_restarts("5", Some("b")), 1, "an occurrence was added");
}
