//! Tests of file selection, invalid input and size limits.

use std::process::Command;

use pennant::api::object::ObjectExt;
use serde_json::{Value, json};

use super::{RENDER_ARGS, create_fleet_directory, format_widget_header, load_objects};
use crate::harness::{CommandRunner, build_pennant_command};
use crate::preview::{assert_contains_all, parse_list_items};

fn list_names(objects: &[Value]) -> Vec<&str> {
    objects.iter().map(Value::name).collect()
}

#[test]
fn loader_combines_files_directories_and_stdin() {
    let directory = create_fleet_directory();
    for (file, name) in [
        ("a.yaml", "a"),
        ("b.yml", "b"),
        ("deep/er/c.yaml", "c"),
        ("notes.txt", "d"),
    ] {
        directory.write_file(&format!("app/{file}"), format_widget_header(name));
    }
    assert_eq!(list_names(&load_objects(&directory, "-f app")), ["a", "b"]);
    assert_eq!(
        list_names(&load_objects(&directory, "-R -f app -f app/notes.txt")),
        ["a", "b", "c", "d"]
    );
    let stdin_output = build_pennant_command()
        .current_dir(&directory.0)
        .args(RENDER_ARGS.split(' '))
        .args(["-", "app"])
        .run_with_input(format_widget_header("e"));
    assert_eq!(
        list_names(&parse_list_items(&stdin_output.expect_success())),
        ["a", "b", "e"]
    );
    assert_contains_all(
        &directory.run_pennant("render -f app/deep").expect_failure(),
        &["no objects in app/deep; pass -R to read subdirectories"],
    );
    assert_contains_all(
        &directory
            .run_pennant("render -f absent.yaml")
            .expect_failure(),
        &["absent.yaml: No such file"],
    );
}

#[test]
fn loader_assigns_default_namespace_when_unset() {
    let directory = create_fleet_directory();
    directory.write_file(
        "x.yaml",
        "{apiVersion: v1, kind: ConfigMap, metadata: {name: a}}",
    );
    assert_eq!(
        load_objects(&directory, "-f x.yaml")[0].namespace(),
        "default"
    );
    assert_eq!(
        load_objects(&directory, "-f x.yaml -n shop")[0].namespace(),
        "shop"
    );
}

#[test]
fn loader_flattens_nested_lists() {
    let directory = create_fleet_directory();
    let build_widget = |name| pennant::manifest::parse_yaml(&format_widget_header(name)).unwrap();
    let build_list = |kind: &str, items: Value| json!({"apiVersion": "example.com/v1", "kind": kind, "items": items});
    let items = [
        build_list(
            "List",
            json!([build_list("WidgetList", json!([build_widget("a")]))]),
        ),
        build_widget("b"),
        build_list("List", json!([])),
    ];
    directory.write_file("x.json", build_list("List", json!(items)).to_string());
    assert_eq!(
        load_objects(&directory, "-f x.json"),
        [build_widget("a"), build_widget("b")]
    );
}

#[test]
fn loader_skips_local_config_by_default() {
    let directory = create_fleet_directory();
    let format_annotated_widget = |name: &str, value: &str| {
        format_widget_header(name).replace(
            "shop",
            &format!("shop, annotations: {{config.kubernetes.io/local-config: '{value}'}}"),
        )
    };
    directory.write_file(
        "x.yaml",
        [
            format_annotated_widget("a", "true"),
            format_annotated_widget("b", "false"),
            format_annotated_widget("c", ""),
        ]
        .join("---\n"),
    );
    assert_eq!(list_names(&load_objects(&directory, "-f x.yaml")), ["b"]);
    assert_eq!(
        list_names(&load_objects(
            &directory,
            "-f x.yaml --include-local-config"
        )),
        ["a", "b", "c"]
    );
}

#[test]
fn loader_reports_file_and_line_for_invalid_input() {
    let directory = create_fleet_directory();
    let first_document = format_widget_header("a");
    let config_map = "{apiVersion: v1, kind: ConfigMap, metadata: {name: a}}\n";
    for (second_document, error) in [
        (
            "apiVersion: v1\nmetadata: {name: b}\n",
            "x.yaml:5: kind is missing",
        ),
        (
            "apiVersion: v1\nkind: Pod\n",
            "x.yaml:5: metadata.name is missing",
        ),
        (
            "apiVersion: v1\nkind: List\nitems:\n-\n",
            "x.yaml:8: expected a Kubernetes object, found null",
        ),
        (
            &(format_widget_header("b") + "spec: {}\nspec: {}\n"),
            "x.yaml:9: duplicate key \"spec\"",
        ),
        (
            &first_document,
            "x.yaml:5: Widget shop/a is also defined at x.yaml:1",
        ),
        (
            &format!(
                "{config_map}---\n{}",
                config_map.replace("a}", "a, namespace: default}")
            ),
            "x.yaml:7: ConfigMap default/a is also",
        ),
        (
            &(format_widget_header("b") + "spec:\n\ta: 1\n"),
            "x.yaml:9: tab",
        ),
        (
            &(format_widget_header("b") + "spec: {{ .Values.spec }}\n"),
            "x.yaml:8: a map or list cannot be a key",
        ),
        (
            &format_widget_header("b").replace("shop", "shop, labels: {version: 1.10}"),
            "x.yaml:7: metadata.labels.version must be a string",
        ),
    ] {
        directory.write_file("x.yaml", format!("{first_document}---\n{second_document}"));
        let output = directory.run_pennant(&format!("{RENDER_ARGS} x.yaml"));
        assert_eq!(output.stdout, "");
        assert_contains_all(&output.expect_failure(), &[error]);
    }
    directory.write_file(
        "x.yaml",
        [first_document.as_bytes(), b"spec: caf\xe9\n"].concat(),
    );
    assert_contains_all(
        &directory
            .run_pennant(&format!("{RENDER_ARGS} x.yaml"))
            .expect_failure(),
        &["x.yaml:4: invalid UTF-8 byte sequence"],
    );
}

#[test]
fn loader_accepts_50_mb_bundle_and_1_mb_crd() {
    let directory = create_fleet_directory();
    let text = format!("    {}\n", "0123456789".repeat(100)).repeat(25);
    let format_widget = |index: usize| {
        format!(
            "---\n{}spec:\n  text: |\n{text}",
            format_widget_header(&format!("w{index}"))
        )
    };
    let bundle: String = (0..2000).map(format_widget).collect();
    let build_property = |index: usize| {
        (
            format!("field{index}"),
            json!({"type": "string", "description": "x".repeat(100)}),
        )
    };
    let mut schema =
        json!({"type": "object", "properties": (0..8000).map(build_property).collect::<Value>()});
    for _ in 0..30 {
        schema = json!({"type": "object", "properties": {"inner": schema}});
    }
    let crd = json!({
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        "metadata": {"name": "widgets.example.com"},
        "spec": {
            "group": "example.com",
            "names": {"kind": "Widget"},
            "versions": [{"schema": {"openAPIV3Schema": schema}}],
        },
    });
    assert!(bundle.len() > 50_000_000 && crd.to_string().len() > 1 << 20);
    directory.write_file("bundle.yaml", bundle);
    directory.write_file("crd.yaml", pennant::manifest::to_yaml(&crd));
    assert!(load_objects(&directory, "-f crd.yaml") == [crd]);
    // No policy selects the Widgets, so each one that was loaded produces a note.
    directory.write_file("one.yaml", super::FLEET.lines().next().unwrap());
    let output = directory.run_pennant("render -f one.yaml bundle.yaml");
    assert_eq!(
        (
            output.exit_code,
            output
                .stderr
                .matches("is not scheduled to any cluster")
                .count()
        ),
        (0, 2000)
    );
}

#[test]
fn loader_rejects_oversized_input_within_memory_limit() {
    let directory = create_fleet_directory();
    let format_list_level = |depth: usize| {
        format!(
            "  l{depth}: &l{depth} [{}]\n",
            vec![format!("*l{}", depth - 1); 9].join(", ")
        )
    };
    directory.write_file(
        "bomb.yaml",
        format_widget_header("a")
            + "spec:\n  l0: &l0 {lol: lol}\n"
            + &(1..30).map(format_list_level).collect::<String>(),
    );
    let format_merge_level = |depth: usize| {
        format!(
            "  l{depth}: &l{depth} {{a: {{<<: *l{0}}}, b: {{<<: *l{0}}}}}\n",
            depth - 1
        )
    };
    directory.write_file(
        "merges.yaml",
        format_widget_header("a")
            + "spec:\n  l0: &l0 {a: b}\n"
            + &(1..60).map(format_merge_level).collect::<String>(),
    );
    directory.write_file(
        "deep.yaml",
        format_widget_header("a") + "spec: " + &"[".repeat(100_000),
    );
    directory.write_file(
        "deep.json",
        "{\"a\":".repeat(100_000) + "1" + &"}".repeat(100_000),
    );
    std::fs::File::create(directory.0.join("huge.yaml"))
        .unwrap()
        .set_len(1 << 32)
        .unwrap();
    for (file, error) in [
        ("bomb.yaml", "alias expansion exceeds the limit"),
        ("merges.yaml", "alias expansion exceeds the limit"),
        ("deep.yaml", "limit"),
        ("deep.json", "nesting exceeds the depth limit of 100"),
        ("huge.yaml", "exceeds the size limit of 128 MiB"),
    ] {
        let shell_args = [
            "-c",
            "ulimit -d 262144 && exec \"$@\"",
            "sh",
            env!("CARGO_BIN_EXE_pennant"),
            "render",
            "-f",
            file,
        ];
        assert_contains_all(
            &Command::new("sh")
                .current_dir(&directory.0)
                .args(shell_args)
                .run_to_completion()
                .expect_failure(),
            &[file, error],
        );
    }
}
