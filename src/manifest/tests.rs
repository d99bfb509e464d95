use serde_json::json;

use super::*;

const CONFIG_MAP_HEADER: &str = "apiVersion: v1\nkind: ConfigMap\nmetadata: {name: a}\n";

fn get_parse_error(text: &str) -> String {
    parse_manifests("f", text).unwrap_err().to_string()
}

#[test]
fn parser_resolves_scalars_like_kubectl() {
    let text = "[0644, 089, 1_000, 1:30, yEs, yes, n, 2001-01-01, 0x1F, -0b11, 1e3, 1.0, .5, \
                1e999, +, '1', !!str 2, ~]";
    let expected = json!([
        420,
        89,
        1000,
        "1:30",
        "yEs",
        true,
        false,
        "2001-01-01",
        31,
        -3,
        1000,
        1,
        0.5,
        "1e999",
        "+",
        "1",
        "2",
        null
    ]);
    assert_eq!(parse_yaml(text).unwrap(), expected);
    assert_eq!(
        parse_yaml("{on: 1, 5432: 9007199254740993}").unwrap(),
        json!({"true": 1, "5432": 9_007_199_254_740_993_i64})
    );
}

#[test]
fn parser_expands_merge_keys() {
    let value = parse_yaml(
        "base: &b {mode: 0644, tier: gold}\ncopy: {<<: *b, tier: iron}\nlate: {tier: iron, <<: *b}",
    )
    .unwrap();
    assert_eq!(value["copy"], json!({"mode": 420, "tier": "iron"}));
    assert_eq!(value["late"], value["base"]);
}

#[test]
fn parse_errors_include_file_and_line() {
    let list =
        "apiVersion: v1\nkind: List\nitems:\n- {apiVersion: v1, kind: A, metadata: {name: a}}\n";
    for (text, message) in [
        (
            format!("{CONFIG_MAP_HEADER}---\n# note\napiVersion: v1\nmetadata: {{name: b}}"),
            "f:6: kind is missing",
        ),
        (
            format!("{CONFIG_MAP_HEADER}--- # two\n{CONFIG_MAP_HEADER}data:\n  a: b\n  a: c\n"),
            "f:10: duplicate key \"a\"",
        ),
        (
            format!("{list}- null\n"),
            "f:5: expected a Kubernetes object, found null",
        ),
        (
            format!("{list}- kind: B\n  apiVersion: v1\n  metadata:\n    name: 1\n"),
            "f:8: metadata.name must be a string; quote the value",
        ),
        (
            format!("{CONFIG_MAP_HEADER}data: &a {{b: *a}}"),
            "f:4: recursive alias: the anchored value contains an alias to itself",
        ),
        (
            "{\"kind\": \"A\",\n \"kind\": \"B\"}".into(),
            "f:2: duplicate key \"kind\"",
        ),
        (
            "{\"kind\": \"List\", \"items\": [\n\n\t{\"kind\": \"A\"}]}".into(),
            "f:3: apiVersion is missing",
        ),
        (
            format!(
                "{CONFIG_MAP_HEADER}data: {}{}",
                "[".repeat(100),
                "]".repeat(100)
            ),
            "f:4: nesting exceeds the depth limit of 100",
        ),
    ] {
        assert_eq!(get_parse_error(&text), message);
    }
}

#[test]
fn locate_field_returns_line_of_field_or_parent() {
    let text = format!(
        "{CONFIG_MAP_HEADER}---\n# é\n{CONFIG_MAP_HEADER}spec:\n  a.b/c: 1\n  rules:\n  - x: 1\n  \
         - x: 2\n    path: 3\n"
    );
    let location = &parse_manifests("f", &text).unwrap()[1].location;
    for (field, line) in [
        ("", 6),
        ("spec.a.b/c", 10),
        ("spec.rules[1]", 13),
        ("spec.rules[1].path", 14),
        ("spec.rules[2].x", 11),
    ] {
        assert_eq!(location.locate_field(field).line, line, "{field}");
    }
}

#[test]
fn yaml_writer_round_trips_random_values() {
    const TOKENS: &[&str] = &[
        "", " ", "\n", "\t", "\r", "a", "on", "1", "0", ".", "e", ":", "#", "-", "---", "'", "\"",
        "\\", "é", "\u{85}", "\u{2028}", "<<", "{", "*", "null", "_", "%YAML",
    ];
    fn generate_string(rng: &mut fastrand::Rng) -> String {
        let repeat_count = if rng.u8(..) == 0 { 600 } else { 1 };
        (0..rng.usize(..5))
            .map(|_| TOKENS[rng.usize(..TOKENS.len())])
            .collect::<String>()
            .repeat(repeat_count)
    }
    fn generate_value(rng: &mut fastrand::Rng, depth: u8) -> Value {
        match rng.u8(..if depth == 0 { 4 } else { 8 }) {
            0 => [
                json!(null),
                json!(true),
                json!(-7),
                json!(1.5e-9),
                json!(1e30),
            ][rng.usize(..5)]
            .clone(),
            1..4 => generate_string(rng).into(),
            4 | 5 => (0..rng.u8(..4))
                .map(|_| generate_value(rng, depth - 1))
                .collect(),
            _ => (0..rng.u8(..4))
                .map(|_| (generate_string(rng), generate_value(rng, depth - 1)))
                .collect(),
        }
    }
    let mut rng = fastrand::Rng::with_seed(3);
    for _ in 0..3000 {
        let value = generate_value(&mut rng, 3);
        let yaml = to_yaml(&value);
        assert_eq!(parse_yaml(&yaml), Ok(value), "{yaml}");
    }
}

fn merge_spec(kind: &str, spec: Value, patch: Value) -> Result<Value, String> {
    let mut object = json!({"apiVersion": "v1", "kind": kind, "spec": spec});
    apply_strategic_merge(&mut object, &json!({"spec": patch}))
        .map_err(|error| error.to_string())?;
    Ok(object["spec"].take())
}

#[test]
fn strategic_merge_matches_containers_by_name() {
    let spec = json!({"containers": [
        {"name": "proxy"},
        {"name": "app", "args": ["a"], "tty": true, "env": [{"name": "A"}, {"name": "B"}]},
    ]});
    let patch = json!({"containers": [
        {"name": "app", "args": ["b"], "tty": null, "env": [{"name": "A", "$patch": "delete"}]},
    ]});
    let expected = json!({"containers": [
        {"name": "proxy"},
        {"name": "app", "args": ["b"], "env": [{"name": "B"}]},
    ]});
    assert_eq!(merge_spec("Pod", spec.clone(), patch), Ok(expected));
    let error = merge_spec("Pod", spec, json!({"containers": [{"image": "a"}]})).unwrap_err();
    assert_eq!(
        error,
        "/spec/containers/0: the list item is missing the merge key `name`"
    );
}

#[test]
fn strategic_merge_distinguishes_ports_by_protocol() {
    let spec = json!({"ports": [{"port": 53, "protocol": "UDP"}, {"port": 53}]});
    let result = merge_spec(
        "Service",
        spec,
        json!({"ports": [{"port": 53, "name": "tcp"}]}),
    )
    .unwrap();
    assert_eq!(
        result["ports"],
        json!([{"port": 53, "protocol": "UDP"}, {"port": 53, "name": "tcp"}])
    );
}

#[test]
fn strategic_merge_merges_custom_lists_only_with_named_items() {
    let spec = json!({"parts": [{"name": "a", "size": 1}, {"name": "b"}], "rules": [{"to": 1}]});
    let patch = json!({"parts": [{"name": "b", "size": 2}], "rules": [{"to": 2}]});
    let expected = json!({
        "parts": [{"name": "a", "size": 1}, {"name": "b", "size": 2}],
        "rules": [{"to": 2}],
    });
    assert_eq!(merge_spec("Widget", spec.clone(), patch), Ok(expected));
    let replaced = merge_spec(
        "Widget",
        spec,
        json!({"parts": [{"$patch": "replace"}, {"name": "c"}]}),
    )
    .unwrap();
    assert_eq!(replaced["parts"], json!([{"name": "c"}]));
}

#[test]
fn strategic_merge_adds_both_ports_when_one_omits_protocol() {
    let tcp = json!({"name": "https", "port": 443});
    let udp = json!({"name": "quic", "port": 443, "protocol": "UDP"});
    for merge in [apply_strategic_merge, merge::apply_kustomize_merge] {
        for (existing, added) in [
            (vec![], vec![&tcp, &udp]),
            (vec![], vec![&udp, &tcp]),
            (vec![&tcp], vec![&udp]),
        ] {
            let mut service =
                json!({"apiVersion": "v1", "kind": "Service", "spec": {"ports": existing}});
            merge(&mut service, &json!({"spec": {"ports": added}})).unwrap();
            let ports = crate::api::object::as_items(&service["spec"]["ports"]);
            assert!(
                ports.len() == 2 && ports.contains(&tcp) && ports.contains(&udp),
                "{service}"
            );
        }
    }
}

#[test]
fn parser_reports_same_lines_for_lf_crlf_and_cr() {
    let yaml = format!(
        "{CONFIG_MAP_HEADER}---\n# note\n{CONFIG_MAP_HEADER}data:\n  a: |\n    x\n  b: c\n"
    );
    let json = "{\"apiVersion\": \"v1\", \"kind\": \"A\", \"metadata\": {\"name\": \
                \"a\"},\n\"data\": {\"a\": \"x\\n\",\n\"b\": 1}}\n";
    for line_break in ["\n", "\r\n", "\r"] {
        for (text, expected_lines) in [(yaml.clone(), (6, 12)), (json.repeat(2), (4, 6))] {
            let ManifestDocument { object, location } =
                &parse_manifests("f", &text.replace('\n', line_break)).unwrap()[1];
            assert_eq!(
                (location.line, location.locate_field("data.b").line),
                expected_lines,
                "{line_break:?}"
            );
            assert_eq!(object["data"]["a"], "x\n");
        }
    }
}

#[test]
fn json_comment_is_reported_at_its_line() {
    let object = "{\n\"apiVersion\": \"v1\",\n\"kind\": \"ConfigMap\",\n\"metadata\": {\"name\": \"a\"}\n}\n";
    for (text, line) in [
        (format!("// note\n{object}"), 1),
        (format!("\n  /* note */ {object}"), 2),
        (object.replace("\"v1\",", "\"v1\", // note: x"), 2),
    ] {
        let expected = format!("f:{line}: JSON does not allow comments");
        assert_eq!(get_parse_error(&text), expected);
    }
}

#[test]
fn parser_rejects_values_that_are_disproportionate_to_their_text() {
    let items = vec![r#"{"a":1}"#; 200_000].join(",");
    for text in [
        format!("{{\n\"items\": [{items}]}}"),
        format!("a: 1\nitems: [{items}]"),
    ] {
        let message = get_parse_error(&text);
        assert!(message.starts_with("f:2: too many small maps"), "{message}");
    }
    let items = vec![r#"{"a": "01234567890123456789"}"#; 200_000].join(",");
    let header = r#""apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": "a"}"#;
    let message = get_parse_error(&format!("{{{header}, \"data\": [{items}]}}"));
    assert!(
        message.contains("128 MiB for one parsed object"),
        "{message}"
    );
}
