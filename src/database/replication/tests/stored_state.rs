//! Decoding of annotations that release 0.1.0 stored, and of corrupt ones.

use super::*;
use crate::database::replication::backup::BackupSource;
use crate::database::replication::state::StopReason;

/// `tests/it/stored_data.rs` describes this file.
const FIXTURE: &str = include_str!("../../../../tests/fixtures/0.1.0/annotations.jsonl");

fn find_fixture(name: &str) -> Value {
    let mut objects = FIXTURE
        .lines()
        .map(|line| serde_json::from_str::<Value>(line).unwrap());
    objects.find(|object| object.name() == name).unwrap()
}

#[test]
fn released_stop_reasons_decode_to_equivalent_variants() {
    for (name, expected) in [
        ("restore-intact", Some(StopReason::Restoring)),
        ("restore-torn", Some(StopReason::PartiallyRestored)),
        ("restore-succeeded", None),
    ] {
        let state = ReplicaGroupState::from_stateful_set(&find_fixture(name)).unwrap();
        assert_eq!(state.stop_reason, expected, "{name}");
    }
}

#[test]
fn released_backup_source_round_trips_without_loss() {
    let snapshot = find_fixture("backup.nightly.data-orders-main-0");
    let source = BackupSource::from_backup(&decode_observed_object(&snapshot).unwrap()).unwrap();
    assert_eq!(
        snapshot.get_annotation(labels::BACKUP_SOURCE),
        Some(&*json!(source).to_string())
    );
}

#[test]
fn undecodable_annotation_fails_observation_and_is_reported_in_status() {
    for (key, text) in [
        (labels::STATE, r#"{"members": 2, "stop": "Unknown"}"#),
        (labels::STATE, r#"{"members": 2, "stop": "To"#),
        (labels::REQUEST, r#"{"id": "a"}"#),
        (labels::STATUS, r#"{"ready": "yes"}"#),
    ] {
        let mut model = create_serial_group(2);
        model.stateful_set["status"]["availableReplicas"] = 2.into();
        model.stateful_set["metadata"]["annotations"][key] = text.into();
        let message = model.try_observe_group().unwrap_err().to_string();
        assert!(
            message.contains(&format!("annotation {key} of StatefulSet db")),
            "{message}"
        );

        let observed = observe_replica_group(&model.stateful_set).unwrap();
        assert_eq!(observed.health, ResourceHealth::Unhealthy);
        let status = observed.status.unwrap();
        assert_eq!(status["phase"], "Failed");
        assert_eq!(status["message"], message);
    }
}

#[test]
fn undecodable_state_retains_replicas_and_fails_leader_lookup() {
    let mut model = create_serial_group(2);
    assert!(!ReplicaGroupState::is_stopped(&model.stateful_set));
    model.stateful_set["metadata"]["annotations"][labels::STATE] = "{".into();
    assert!(ReplicaGroupState::is_stopped(&model.stateful_set));
    assert!(get_leader_variables(&model.stateful_set).is_err());
}

#[test]
fn restore_fails_on_undecodable_backup_source() {
    let mut model = create_serial_group(2);
    model
        .run_operation(json!({"type": "Backup", "backup": "b"}))
        .unwrap();
    model.backups[0]["metadata"]["annotations"][labels::BACKUP_SOURCE] = "{".into();
    let restore = json!({"type": "Restore", "backup": "b", "overwrite": true});
    let message = model.run_operation(restore).unwrap_err();
    assert!(
        message.contains("cannot decode annotation pennant.dev/backup-source"),
        "{message}"
    );
}

#[test]
fn restore_accepts_backup_of_another_definition_only_if_declared() {
    for (definitions, is_accepted) in [(json!(["other"]), false), (json!(["released"]), true)] {
        let mut model = create_serial_group(2);
        model.spec["restoresBackupsOf"] = definitions;
        model
            .run_operation(json!({"type": "Backup", "backup": "b"}))
            .unwrap();
        let annotation = &mut model.backups[0]["metadata"]["annotations"][labels::BACKUP_SOURCE];
        let mut source: Value = serde_json::from_str(annotation.as_str().unwrap()).unwrap();
        let (_, component) = source["engine"].as_str().unwrap().split_once('/').unwrap();
        source["engine"] = format!("released/{component}").into();
        *annotation = source.to_string().into();
        let restore = json!({"type": "Restore", "backup": "b", "overwrite": true});
        assert_eq!(model.run_operation(restore).is_ok(), is_accepted);
    }
}
