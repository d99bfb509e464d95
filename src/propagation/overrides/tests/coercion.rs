//! Tests of the type conversion of expanded variables.

use super::*;

/// Applies `overriders` with `$V` replaced by a variable whose value is `value`.
fn apply_override_with_value(
    template: &Value,
    overriders: &str,
    value: &str,
) -> Result<Value, String> {
    let cluster =
        Cluster::from_object(&json!({"metadata": {"name": "a", "annotations": {"v": value}}}))
            .unwrap();
    let overriders = overriders.replace("$V", "'${cluster.annotations.v}'");
    let spec = format!("{{overrideRules: [{{variables: true, overriders: {overriders}}}]}}");
    let outcome = build_policy_index(&[build_policy("p", &spec)])
        .apply_to_clusters(template, &[&cluster])
        .remove(0);
    outcome
        .result
        .map(|overridden| overridden.object)
        .map_err(|error| error.cause)
}

fn add_value(template: &Value, path: &str, value: &str) -> Result<Value, String> {
    let overriders = format!("{{plaintext: [{{operator: add, path: {path}, value: $V}}]}}");
    apply_override_with_value(template, &overriders, value)
        .map(|object| get_value_at_path(&object, path))
}

#[test]
fn coercion_uses_builtin_field_type() {
    for (path, value, expected) in [
        ("/spec/replicas", "3", json!(3)),
        ("/spec/paused", "true", json!(true)),
        (
            "/spec/template/spec/containers/1/securityContext/runAsUser",
            "4294967296",
            json!(4_294_967_296_i64),
        ),
        ("/spec/strategy/rollingUpdate/maxSurge", "2", json!(2)),
        ("/spec/strategy/rollingUpdate/maxSurge", "25%", json!("25%")),
        (
            "/spec/template/spec/containers/1/resources/limits/cpu",
            "2",
            json!("2"),
        ),
        (
            "/spec/template/spec/containers/1/env/0/value",
            "3",
            json!("3"),
        ),
        ("/metadata/labels/replicas", "true", json!("true")),
        ("/spec/unknown", "3", json!("3")),
    ] {
        assert_eq!(
            add_value(&build_deployment(), path, value),
            Ok(expected),
            "{path}"
        );
    }
    let config_map = parse_test_yaml(
        "{apiVersion: v1, kind: ConfigMap, metadata: {name: a}, data: {a.json: '{\"size\": 1}'}}",
    );
    assert_eq!(
        add_value(&config_map, "/data/replicas", "3"),
        Ok(json!("3"))
    );
    let embedded = "{fieldOverrider: [{fieldPath: /data/a.json, json: [{operator: add, subPath: \
                    /size, value: $V}]}]}";
    assert_eq!(
        apply_override_with_value(&config_map, embedded, "3").unwrap()["data"]["a.json"],
        r#"{"size":"3"}"#
    );
    let env = "{envOverrider: [{operator: add, value: [{name: C, valueFrom: {secretKeyRef: {key: \
               $V, optional: $V}}}]}]}";
    let object = apply_override_with_value(&build_deployment(), env, "true").unwrap();
    let reference = get_value_at_path(
        &object,
        &format!("{POD_SPEC}/containers/0/env/0/valueFrom/secretKeyRef"),
    );
    assert_eq!(reference, json!({"key": "true", "optional": true}));
}

#[test]
fn coercion_converts_merge_key_before_merge() {
    let service = parse_test_yaml(
        "{apiVersion: v1, kind: Service, metadata: {name: a}, spec: {ports: [{port: 80, name: \
         a}]}}",
    );
    let overriders = "{merge: {spec: {ports: [{port: $V, targetPort: $V, nodePort: '1'}], \
                      selector: {port: $V}}}}";
    let expected = parse_test_yaml(
        "{ports: [{port: 80, name: a, targetPort: 80, nodePort: '1'}], selector: {port: '80'}}",
    );
    assert_eq!(
        apply_override_with_value(&service, overriders, "80").unwrap()["spec"],
        expected
    );
}

#[test]
fn coercion_infers_type_from_current_value_for_custom_kind() {
    let spec =
        "{ratio: 1, enabled: false, version: '1', pools: [{name: a, size: x}, {name: b, size: 1}]}";
    let widget = parse_test_yaml(&format!(
        "{{apiVersion: example.com/v1, kind: Widget, metadata: {{name: a}}, spec: {spec}}}"
    ));
    for (path, value, expected) in [
        ("/spec/replicas", "3", json!(3)),
        ("/spec/ratio", "0.5", json!(0.5)),
        ("/spec/ratio", "25%", json!("25%")),
        ("/spec/enabled", "true", json!(true)),
        ("/spec/version", "2", json!("2")),
        ("/spec/absent", "2", json!("2")),
    ] {
        assert_eq!(add_value(&widget, path, value), Ok(expected), "{path}");
    }
    let merged = apply_override_with_value(
        &widget,
        "{merge: {spec: {pools: [{name: b, size: $V}]}}}",
        "3",
    )
    .unwrap();
    assert_eq!(merged["spec"]["pools"][1]["size"], 3);
}

#[test]
fn coercion_fails_rule_on_unparsable_value() {
    let expected = "/spec/replicas must be a 32-bit integer, but the value of \
                    cluster.annotations.v cannot be parsed as that type";
    for value in ["three", "", "1.5", "010", "true", "null", "2147483648"] {
        assert_eq!(
            add_value(&build_deployment(), "/spec/replicas", value).unwrap_err(),
            expected,
            "{value}"
        );
    }
    assert!(
        add_value(&build_deployment(), "/spec/paused", "yes")
            .unwrap_err()
            .starts_with("/spec/paused must be a Boolean")
    );
}
