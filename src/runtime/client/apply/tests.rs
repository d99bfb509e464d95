//! Tests of the pure parts. `tests/it/propagation/member_writes.rs` tests against an API server.

use super::*;

fn add_managed_fields(mut object: Value, owned: Value, foreign: Value) -> Value {
    object["metadata"]["managedFields"] = json!([
        {"manager": "pennant", "operation": "Apply", "fieldsV1": owned},
        {"manager": "other", "operation": "Update", "fieldsV1": foreign},
    ]);
    object
}

fn run_search(
    mut search: ConflictSearch,
    validate: impl Fn(&Value) -> Vec<String>,
) -> Option<Value> {
    while let Some(trial) = search.build_next_trial() {
        let invalid_fields = validate(&trial);
        search.record_trial_result(if invalid_fields.is_empty() {
            Ok(())
        } else {
            Err(&invalid_fields)
        });
    }
    search.into_valid_object()
}

#[test]
fn merge_keeps_duplicate_and_foreign_items_and_removes_omitted_items() {
    let item = json!({".": {}, "f:name": {}, "f:value": {}});
    let owned =
        json!({"f:env": {r#"k:{"name":"A"}"#: item, r#"k:{"name":"OLD"}"#: item}, "f:dropped": {}});
    let foreign = json!({"f:env": {r#"k:{"name":"MESH"}"#: item}});
    let build_env = |pairs: &[(&str, &str)]| -> Value {
        pairs
            .iter()
            .map(|(name, value)| json!({"name": name, "value": value}))
            .collect()
    };
    let live_env = build_env(&[("A", "0"), ("MESH", "on"), ("OLD", "1")]);
    let live = json!({"env": live_env, "dropped": 1, "default": 2});
    let manifest = json!({"env": build_env(&[("A", "1"), ("A", "$(A)2")])});
    let merged = merge_manifest(
        &add_managed_fields(live, owned, foreign),
        &manifest,
        "pennant",
    )
    .object;
    assert_eq!(
        merged["env"],
        build_env(&[("A", "1"), ("MESH", "on"), ("A", "$(A)2")])
    );
    assert_eq!(
        [&merged["dropped"], &merged["default"]],
        [&Value::Null, &json!(2)]
    );
}

#[test]
fn conflict_search_removes_only_conflicting_field_when_cause_is_parent_path() {
    let mut spec: Value = (0..40)
        .map(|index| (format!("field{index}"), json!(index)))
        .collect();
    spec["git"] = json!({"url": "a", "revision": "b"});
    spec["immutable"] = json!(true);
    let live = add_managed_fields(
        json!({"spec": spec}),
        json!({}),
        json!({"f:spec": {"f:git": {}}}),
    );
    let manifest = json!({"spec": {"oci": {"image": "c"}}});
    let validate = |trial: &Value| match &trial["spec"] {
        spec if spec["immutable"].is_null() => vec!["spec.immutable".to_owned()],
        spec if !spec["git"].is_null() => vec!["spec".to_owned()],
        _ => Vec::new(),
    };
    let start_search = || {
        ConflictSearch::new(
            merge_manifest(&live, &manifest, "pennant"),
            &["spec".to_owned()],
        )
    };
    json_patch::merge(&mut spec, &json!({"git": null, "oci": {"image": "c"}}));
    assert_eq!(run_search(start_search(), validate).unwrap()["spec"], spec);
    assert_eq!(
        run_search(start_search(), |_| vec!["spec".to_owned()]),
        None
    );
}
