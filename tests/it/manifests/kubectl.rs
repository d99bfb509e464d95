//! Compares parsing and strategic merge with kubectl.

use pennant::manifest::{apply_strategic_merge, parse_yaml};
use pennant::sandbox::executables::Executable;
use serde_json::{Value, json};

use super::{create_fleet_directory, format_widget_header, load_objects};
use crate::harness::{CommandRunner, build_tool_command};
use crate::preview::{TestDirectory, assert_contains_all};

/// Returns the objects in `file` after `kubectl patch --local`.
fn run_kubectl_patch(
    directory: &TestDirectory,
    file: &str,
    patch_type: &str,
    patch: &str,
) -> Vec<Value> {
    let arguments = [
        "patch", "--local", "-o", "json", "-f", file, "--type", patch_type, "-p", patch,
    ];
    let stdout = build_tool_command(Executable::Kubectl)
        .current_dir(&directory.0)
        .args(arguments)
        .run_to_completion()
        .expect_success();
    serde_json::Deserializer::from_str(&stdout)
        .into_iter()
        .map(Result::unwrap)
        .collect()
}

#[track_caller]
fn assert_parses_like_kubectl(content: impl AsRef<[u8]>) -> Vec<Value> {
    let directory = create_fleet_directory();
    directory.write_file("x.yaml", &content);
    let actual = load_objects(&directory, "-f x.yaml");
    let expected = run_kubectl_patch(&directory, "x.yaml", "json", "[]");
    assert_eq!(
        actual,
        expected,
        "{}",
        String::from_utf8_lossy(content.as_ref())
    );
    directory.write_file(
        "printed.yaml",
        directory
            .run_pennant("render --cluster one -f fleet.yaml -f x.yaml")
            .expect_success(),
    );
    assert_eq!(
        run_kubectl_patch(&directory, "printed.yaml", "json", "[]"),
        expected
    );
    actual
}

#[test]
fn parser_matches_kubectl_for_encodings_and_separators() {
    let first = format_widget_header("a") + "spec: {text: é😀}\n";
    let second = format_widget_header("b") + "spec:\n  text: |\n    one\n    two\n";
    let parse = |text: &str| parse_yaml(text).unwrap();
    let build_list = |kind: &str, items: Value| json!({"apiVersion": "example.com/v1", "kind": kind, "items": items});
    let utf16 = format!("\u{feff}{first}---\n{second}")
        .encode_utf16()
        .flat_map(u16::to_le_bytes)
        .collect::<Vec<_>>();
    for content in [
        format!("{first}---\n{second}").into_bytes(),
        format!("\u{feff}{first}---\n{second}")
            .replace('\n', "\r\n")
            .into(),
        format!("# head\n---\n---\n{first}---   \n# only a comment\n--- # the second\n{second}---")
            .into(),
        format!("---\n{first}...\n---\n{second}...\n").into(),
        format!("{:#}\n{}", parse(&first), parse(&second)).into(),
        format!(
            "\u{feff}{:#}",
            build_list("List", json!([parse(&first), parse(&second)]))
        )
        .replace("  ", "\t")
        .into(),
        format!("{}\n---\n{second}", parse(&first)).into(),
        build_list(
            "WidgetList",
            json!([{"metadata": parse(&first)["metadata"]}, parse(&second)]),
        )
        .to_string()
        .into(),
        utf16,
    ] {
        assert_eq!(assert_parses_like_kubectl(content).len(), 2);
    }
}

#[test]
fn parser_matches_kubectl_for_anchors_merge_keys_and_scalars() {
    let spec = r#"spec:
  base: &b {mode: 0644, tier: gold}
  other: &o {mode: 1, extra: [a]}
  copy: {<<: *b, tier: iron}
  late: {tier: iron, <<: *b}
  both: {<<: [*b, *o]}
  text: ["on", "01234", "20240101.12345678", '0x10', "1e3", "null", "2001-01-01", ""]
  keys: {5432: a, on: b, 0x10: c, 1.5: d, "no": e}
  words: [yes, No, off, y, yEs, ~, Null, nULL, 2001-01-01, 2001-12-14T21:59:43Z, 1:30, =, "a\tb\u0085\x7f"]
  numbers: [089, 0o17, 1_000, +1, -0, 1e3, 1.0, .5, 0b101, 9007199254740993, 9223372036854775807, 1.5e-7, 1.2.3]
  tagged: [!!str 1, !!int "2", !!float 3, !!binary aGk=, !custom text]
  folded: >-
    one
    two

    three
  kept: |+
    one

  plain: one
    two
"#;
    let loaded = &assert_parses_like_kubectl(format_widget_header("a") + spec)[0]["spec"];
    assert_eq!(loaded["copy"], json!({"mode": 420, "tier": "iron"}));
    assert_eq!(
        (&loaded["keys"]["5432"], &loaded["numbers"][9]),
        (&json!("a"), &json!(9_007_199_254_740_993_i64))
    );
}

#[test]
fn parser_matches_kubectl_for_random_scalars() {
    const TOKENS: [&str; 20] = [
        "0", "0", "1", "7", "9", "_", ".", "-", "+", "e", "E", "x", "o", "b", ":", "f", "n", "y",
        "N", "00",
    ];
    let mut rng = fastrand::Rng::with_seed(5);
    let mut generate_scalar = || {
        (0..rng.usize(1..6))
            .map(|_| TOKENS[rng.usize(..TOKENS.len())])
            .collect::<String>()
    };
    let scalars: Vec<_> = (0..6000)
        .map(|_| generate_scalar())
        .filter(|text| text != "-" && !text.ends_with(':'))
        .collect();
    let directory = create_fleet_directory();
    let format_entry = |text: &String| format!("- bare: {text}\n  quoted: '{text}'\n");
    directory.write_file(
        "x.yaml",
        format_widget_header("a")
            + "spec:\n"
            + &scalars.iter().map(format_entry).collect::<String>(),
    );
    directory.write_file(
        "printed.yaml",
        directory
            .run_pennant("render --cluster one -f fleet.yaml -f x.yaml")
            .expect_success(),
    );
    let actual = load_objects(&directory, "-f x.yaml");
    for file in ["x.yaml", "printed.yaml"] {
        let expected = run_kubectl_patch(&directory, file, "json", "[]");
        for index in 0..scalars.len() {
            assert_eq!(
                actual[0]["spec"][index], expected[0]["spec"][index],
                "{file}"
            );
        }
    }
}

#[test]
fn render_preserves_anchor_and_quoting_when_alias_is_patched() {
    let directory = create_fleet_directory();
    let spec = "spec:\n  base: &b {tier: gold}\n  copy: *b\n  text: ['on', '01234', '20240101.12345678']\n";
    directory.write_file("x.yaml", format_widget_header("a") + spec);
    let policy = "{apiVersion: policy.karmada.io/v1alpha1, kind: ClusterOverridePolicy, metadata: {name: a}, \
        spec: {overriders: {plaintext: [{operator: replace, path: /spec/copy/tier, value: 'no'}]}}}";
    directory.write_file("policy.yaml", policy);
    let expected = "  base:\n    tier: gold\n  copy:\n    tier: \"no\"\n  text:\n  - \"on\"\n  - \"01234\"\n  - \"20240101.12345678\"\n";
    assert_contains_all(
        &directory.run_pennant("render -f .").expect_success(),
        &[expected],
    );
}

#[test]
fn strategic_merge_matches_kubectl_patch() {
    let pod = "
apiVersion: v1
kind: Pod
metadata: {name: a, labels: {a: b, c: d}, finalizers: [x, z]}
spec:
  tolerations: [{key: a}]
  volumes: [{name: data, emptyDir: {}}, {name: more, emptyDir: {}}]
  containers:
  - {name: proxy, image: p}
  - name: app
    image: a
    args: [one]
    env: [{name: A, value: '1'}, {name: B, value: '2'}, {name: C, value: '3'}]
    ports: [{containerPort: 80}, {containerPort: 81}]
    volumeMounts: [{name: data, mountPath: /data}]
";
    let directory = TestDirectory::from_files(&[("pod.yaml", pod)]);
    for patch in [
        "{metadata: {labels: {a: null, e: f}, finalizers: [w]}}",
        "{metadata: {$deleteFromPrimitiveList/finalizers: [x]}}",
        "{metadata: {labels: {$patch: replace, e: f}}}",
        "{spec: {tolerations: [{key: b}], nodeSelector: {a: b}}}",
        "{spec: {containers: [{name: app, image: b, args: [two]}]}}",
        "{spec: {containers: [{name: log, image: l}]}}",
        "{spec: {containers: [{name: app, tty: true}, {name: proxy, tty: true}]}}",
        "{spec: {containers: [{name: proxy, $patch: delete}]}}",
        "{spec: {containers: [{$patch: replace}, {name: only, image: o}]}}",
        "{spec: {containers: [{name: app, env: [{name: B, value: '9'}, {name: D, value: '4'}]}]}}",
        "{spec: {containers: [{name: app, env: [{name: A, $patch: delete}, {name: C, value: null}]}]}}",
        "{spec: {containers: [{name: app, ports: [{containerPort: 81, name: b}, {containerPort: 82}]}]}}",
        "{spec: {containers: [{name: app, volumeMounts: [{mountPath: /data, readOnly: true}]}]}}",
        "{spec: {$setElementOrder/containers: [{name: app}, {name: proxy}]}}",
        "{spec: {volumes: [{name: data, $retainKeys: [name, hostPath], hostPath: {path: /a}}]}}",
    ] {
        let patch = parse_yaml(patch).unwrap();
        let mut actual = parse_yaml(pod).unwrap();
        apply_strategic_merge(&mut actual, &patch).unwrap();
        assert_eq!(
            actual,
            run_kubectl_patch(&directory, "pod.yaml", "strategic", &patch.to_string())[0],
            "{patch}"
        );
    }
}
