use serde_json::{Value, json};

use super::binding::{RemovalAction, RemovalReason, ResourceBinding, SyncState};
use super::cluster::Cluster;
use super::condition::{Condition, ReadyReason, ScheduledReason};
use super::object::ObjectExt;
use super::operation::{OperationPhase, OperationStatus};
use super::*;

#[test]
fn enums_display_stored_names() {
    let cases: [(&dyn std::fmt::Display, &str); 10] = [
        (&SyncState::Orphaned, "LeftBehind"),
        (&SyncState::Deleting, "Leaving"),
        (&SyncState::Suspended, "Held"),
        (&SyncState::DriftLoop, "Contested"),
        (&RemovalAction::Evaluating, "Count"),
        (&RemovalAction::AwaitingApproval, "Braked"),
        (&RemovalReason::CrdDeleted, "DefinitionDeleted"),
        (&ReadyReason::CredentialRejected, "CredentialRefused"),
        (&ScheduledReason::NotDivided, "NotDivided"),
        (
            &ScheduledReason::Removed(RemovalReason::CrdDeleted),
            "DefinitionDeleted",
        ),
    ];
    for (value, expected) in cases {
        assert_eq!(value.to_string(), expected);
    }
}

#[test]
fn scheduled_reason_round_trips_and_implies_status() {
    for (reason, is_true) in [
        (ScheduledReason::Success, true),
        (ScheduledReason::NotDivided, true),
        (ScheduledReason::Lazy, false),
        (
            ScheduledReason::Removed(RemovalReason::TemplateDeleted),
            false,
        ),
    ] {
        let condition = Condition::from_scheduled_reason(reason, "");
        assert_eq!(condition.is_true(), is_true, "{reason}");
        assert_eq!(condition.parse_reason(), Some(reason));
        assert!(condition.has_reason(reason));
        assert_eq!(condition.parse_reason::<ReadyReason>(), None);
    }
}

#[test]
fn unprobed_cluster_is_neither_ready_nor_not_ready() {
    for (reason, expected) in [
        (None, (false, false)),
        (Some(ReadyReason::ClusterReady), (true, false)),
        (Some(ReadyReason::WrongCluster), (false, true)),
    ] {
        let mut cluster = Cluster::default();
        cluster
            .status
            .conditions
            .extend(reason.map(|reason| Condition::from_ready_reason(reason, "")));
        assert_eq!((cluster.is_ready(), cluster.is_not_ready()), expected);
    }
}

#[test]
fn operation_status_defaults_only_when_absent() {
    let mut operation = json!({"kind": "DatabaseOperation", "metadata": {"name": "a"}});
    assert_eq!(
        OperationStatus::from_object(&operation).unwrap().phase,
        OperationPhase::Pending
    );
    operation["status"] = json!({"phase": "hunter2"});
    assert_eq!(
        OperationStatus::from_object(&operation)
            .unwrap_err()
            .to_string(),
        "cannot decode status of DatabaseOperation a: \
         a field is missing or has an unexpected type or value"
    );
}

#[test]
fn binding_decode_rejects_malformed_spec_and_foreign_name() {
    let mut binding = json!({
        "metadata": {"name": "web-service"},
        "spec": {"resource": {"apiVersion": "v1", "kind": "Service", "name": "web"}},
    });
    assert!(ResourceBinding::from_object(&binding).is_ok());
    let mut renamed = binding.clone();
    renamed["metadata"]["name"] = json!("other");
    assert!(ResourceBinding::from_object(&renamed).is_err());
    binding["spec"]["leaving"] = json!([{"action": "Unknown"}]);
    assert!(ResourceBinding::from_object(&binding).is_err());
}

#[test]
fn strict_decode_distinguishes_unknown_fields_from_invalid_values() {
    for (spec, is_unknown_field) in [
        (json!({"regoin": "eu"}), true),
        (json!({"region": 1}), false),
    ] {
        let errors = decode_field_strictly::<cluster::ClusterSpec>(&json!({"spec": spec}), "spec");
        assert_eq!(
            errors.unwrap_err().0[0].is_unknown_field(),
            is_unknown_field
        );
    }
}

#[test]
fn managed_fields_iterator_is_empty_without_entries() {
    assert_eq!(Value::Null.iter_managed_fields().count(), 0);
    let object = json!({"metadata": {"managedFields": [{"manager": "a"}, {"manager": "b"}]}});
    assert_eq!(object.iter_managed_fields().count(), 2);
}
