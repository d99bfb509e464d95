//! The order of concurrent operations, and the members and groups that an operation selects.

use super::*;
use crate::api::operation::OperationSpec;

/// The UID equals `name`. `patch` is merged into the object.
fn build_operation(name: &str, created_second: u8, patch: Value) -> QueuedOperation {
    let created_at = format!("2026-01-01T00:00:{created_second:02}Z");
    let mut object = json!({
        "metadata": {"name": name, "uid": name, "namespace": "a", "creationTimestamp": created_at},
        "spec": {"database": "orders"},
    });
    json_patch::merge(&mut object, &patch);
    QueuedOperation::from_object(&object).unwrap()
}

fn build_spec(mut spec: Value) -> OperationSpec {
    spec["database"] = "a".into();
    serde_json::from_value(spec).unwrap()
}

#[test]
fn predecessor_is_older_or_running_operation_on_same_database_and_member() {
    let build_status = |phase| json!({"status": {"phase": "Running", "members": [{"cluster": "eu", "phase": phase}]}});
    for (name, created_second, patch, running_uid, is_expected) in [
        ("z", 4, json!({}), None, true),
        ("a", 5, json!({}), None, true),
        ("z", 5, json!({}), None, false),
        ("a", 6, json!({}), None, false),
        ("a", 6, json!({}), Some("a"), true),
        ("z", 4, build_status("Running"), None, true),
        ("z", 4, build_status("Succeeded"), Some("z"), false),
        ("z", 4, json!({"spec": {"database": "users"}}), None, false),
        ("z", 4, json!({"metadata": {"namespace": "b"}}), None, false),
    ] {
        let operations = [
            build_operation("m", 5, json!({})),
            build_operation(name, created_second, patch),
        ];
        let predecessor = operations[0].find_predecessor(&operations, "eu", running_uid);
        assert_eq!(
            predecessor.map(|operation| operation.name.as_str()),
            is_expected.then_some(name),
            "{:?}",
            operations[1]
        );
    }
}

#[test]
fn member_selection_rejects_clusters_without_database() {
    let select_members = |clusters: &[&str], target_clusters: &[&str]| {
        let spec = build_spec(json!({"type": "Restart", "clusters": clusters}));
        select_operation_members(&spec, target_clusters)
    };
    assert_eq!(select_members(&[], &["eu", "us"]).unwrap(), ["eu", "us"]);
    assert_eq!(select_members(&["us"], &["eu", "us"]).unwrap(), ["us"]);
    assert!(
        select_members(&["ap"], &["eu"])
            .unwrap_err()
            .contains("not on member \"ap\"")
    );
    assert!(
        select_members(&[], &[])
            .unwrap_err()
            .contains("not scheduled")
    );
}

#[test]
fn group_selection_skips_inapplicable_components() {
    let server = create_serial_group(1).observe_group().spec;
    let mut proxy = server.clone();
    proxy.component = "proxy".into();
    proxy.volumes.clear();
    let groups = [proxy, server];
    let select_groups = |spec| select_operation_groups(&build_spec(spec), &groups);
    assert_eq!(select_groups(json!({"type": "Restart"})), Ok(vec![0, 1]));
    assert_eq!(select_groups(json!({"type": "Backup"})), Ok(vec![1]));
    assert_eq!(
        select_groups(json!({"type": "Backup", "component": "proxy"})),
        Ok(vec![0])
    );
    assert_eq!(
        select_groups(json!({"type": "Switchover", "candidate": "a-db-1"})),
        Ok(vec![1])
    );
    assert!(select_groups(json!({"type": "Switchover", "candidate": "b-db-1"})).is_err());
    assert!(select_groups(json!({"type": "Restart", "component": "cache"})).is_err());

    let backup = build_spec(json!({"type": "Backup"}));
    assert_eq!(select_operation_groups(&backup, &groups[..1]), Ok(vec![0]));
}
