//! Compares `-k` with `kustomize build`, and tests its error messages.

use std::os::unix::fs::PermissionsExt;

use pennant::manifest::{ManifestSources, parse_manifests};
use pennant::sandbox::executables::{Executable, locate_kustomize};

use super::{RENDER_ARGS, create_fleet_directory, load_objects};
use crate::harness::{CommandRunner, build_pennant_command, build_tool_command};
use crate::preview::{TestDirectory, assert_contains_all};

/// Extracts the files in `archive`, each of which starts with a line `-- NAME`.
fn extract_archive(directory: &TestDirectory, archive: &str) {
    for (name, content) in archive
        .split("\n-- ")
        .skip(1)
        .map(|file| file.split_once('\n').unwrap())
    {
        directory.write_file(name, format!("{content}\n"));
    }
}

#[test]
fn kustomization_output_matches_kustomize_build() {
    let directory = TestDirectory::from_files(&[]);
    extract_archive(&directory, include_str!("kustomizations.txt"));
    directory.write_file("generators/logo.bin", [0xff, 0, 1, 2].repeat(40));
    directory.write_file(
        "generators/windows.env",
        "\u{feff}FROM=windows\r\n# note\r\nSPACED=a b \r\n",
    );
    for (file, name, value) in [
        ("literal", "literal", "|\n    one\n    two"),
        ("folded", "folded", ">+\n    one\n    two"),
        ("comment", "comment", "|\n    one\n# one"),
        ("indented", "indented", "|\n    one\n    "),
        ("patch", "generated", "|\n    one"),
    ] {
        let text = format!(
            "apiVersion: v1\nkind: ConfigMap\nmetadata: {{name: {name}}}\ndata:\n  a: {value}"
        );
        directory.write_file(&format!("line-breaks/{file}.yaml"), text);
    }
    for file in [
        "line-breaks/kustomization.yaml",
        "line-breaks/operations.yaml",
    ] {
        directory.write_file(
            file,
            std::fs::read_to_string(directory.0.join(file))
                .unwrap()
                .trim_end(),
        );
    }
    let mut case_count = 0;
    for case in std::fs::read_dir(&directory.0)
        .unwrap()
        .map(|entry| entry.unwrap().path())
    {
        let expected = parse_manifests(
            "",
            &build_tool_command(Executable::Kustomize)
                .arg("build")
                .arg(&case)
                .run_to_completion()
                .expect_success(),
        )
        .unwrap();
        let actual = ManifestSources {
            kustomization: Some(case.clone()),
            kustomize_locator: Some(locate_kustomize),
            ..ManifestSources::default()
        }
        .load_documents()
        .unwrap();
        for (actual, expected) in actual.iter().zip(&expected) {
            assert!(
                actual.object == expected.object,
                "{}:\n{}\n{}",
                case.display(),
                actual.object,
                expected.object
            );
        }
        assert_eq!(actual.len(), expected.len(), "{}", case.display());
        case_count += 1;
    }
    assert_eq!(case_count, 13);
}

#[test]
fn render_combines_kustomization_and_files() {
    let directory = create_fleet_directory();
    directory.write_file(
        "app/kustomization.yaml",
        "namespace: shop\nconfigMapGenerator: [{name: a, literals: [b=c]}]",
    );
    directory.write_file(
        "built.yaml",
        build_tool_command(Executable::Kustomize)
            .arg("build")
            .arg(directory.0.join("app"))
            .run_to_completion()
            .expect_success(),
    );
    let built = load_objects(&directory, "-f built.yaml");
    assert_eq!(
        (built.len(), load_objects(&directory, "-k app")),
        (1, built)
    );
    assert_contains_all(
        &directory
            .run_pennant(&format!("{RENDER_ARGS} app"))
            .expect_failure(),
        &["app/kustomization.yaml:1"],
    );
}

#[test]
fn kustomization_errors_name_invalid_field() {
    const KUSTOMIZE_HINT: &str = "kustomize build | pennant apply -f -";
    let directory = create_fleet_directory();
    directory.write_file(
        "app/map.yaml",
        "{apiVersion: v1, kind: ConfigMap, metadata: {name: a}}",
    );
    directory.write_file("app/base/kustomization.yaml", "namePrefix: a");
    directory.write_file("app/component/kustomization.yaml", "kind: Component");
    let build_expecting_error = |fields: &str| {
        directory.write_file(
            "app/kustomization.yaml",
            format!("namespace: shop\n{fields}\n"),
        );
        directory
            .run_pennant(&format!("{RENDER_ARGS} -k app"))
            .expect_failure()
    };
    for (fields, expected_messages) in [
        (
            "resorces: [x]",
            &["app/kustomization.yaml:2: resorces: unknown kustomization field"][..],
        ),
        (
            "components: [absent]",
            &["components[0]: cannot read absent"],
        ),
        (
            "components: [.]",
            &["cycle detected: . includes this kustomization"],
        ),
        (
            "components: [base]",
            &["components[0]: base is not a Component"],
        ),
        (
            "resources: [component]",
            &["resources[0]: component is a Component"],
        ),
        (
            "sortOptions: {}",
            &["sortOptions.order: must be legacy or fifo"],
        ),
        (
            "replacements: [{}]",
            &["app: kustomize build failed", "must specify a source"],
        ),
        (
            "resources: ['https://example.invalid/base?ref=v1']",
            &[
                "resources[0]: remote references are not supported",
                KUSTOMIZE_HINT,
            ],
        ),
        (
            "resources: [.]",
            &["cycle detected: . includes this kustomization"],
        ),
        (
            "resources: [absent.yaml]",
            &["resources[0]: cannot read absent.yaml"],
        ),
        (
            "resources: [map.yaml, map.yaml]",
            &["ConfigMap shop/a is also defined"],
        ),
        (
            "secretGenerator: [{name: a, files: [../fleet.yaml]}]",
            &["outside the kustomization directory"],
        ),
        (
            "resources: [map.yaml]\nconfigMapGenerator: [{name: a}]",
            &["set behavior to merge or replace"],
        ),
        (
            "patches: [{path: map.yaml}]",
            &["patches[0]: patch target v1 ConfigMap a not found"],
        ),
        (
            "replicas: [{name: web, count: 1}]",
            &["replicas[0]", "is named web"],
        ),
        (
            "images: [{name: a, newTag: 1.10}]",
            &["images[0].newTag: must be a string; quote the value"],
        ),
    ] {
        assert_contains_all(&build_expecting_error(fields), expected_messages);
    }
}

#[test]
fn kustomize_stderr_is_redacted_when_secrets_are_present() {
    let directory = create_fleet_directory();
    directory.write_file(
        "app/kustomization.yaml",
        "buildMetadata: []\nresources: [base]",
    );
    directory.write_file(
        "app/base/kustomization.yaml",
        "secretGenerator: [{name: a, literals: [hunter2]}]",
    );
    assert_contains_all(
        &build_tool_command(Executable::Kustomize)
            .arg("build")
            .arg(directory.0.join("app"))
            .run_to_completion()
            .expect_failure(),
        &["hunter2"],
    );
    let message = directory
        .run_pennant(&format!("{RENDER_ARGS} -k app"))
        .expect_failure();
    assert!(
        message.contains("may contain Secret data") && !message.contains("hunter2"),
        "{message}"
    );
}

#[test]
fn preflight_rejects_remote_references_and_plugins() {
    const URL: &str = "https://example.invalid/a.yaml";
    const REMOTE_ERROR: &str = "remote references are not supported";
    let directory = create_fleet_directory();
    // This mock reports that it ran, and downloads nothing.
    directory.write_file("bin/kustomize", "#!/bin/sh\necho mock ran >&2\nexit 1\n");
    std::fs::set_permissions(
        directory.0.join("bin/kustomize"),
        std::fs::Permissions::from_mode(0o755),
    )
    .unwrap();
    let format_plugin = |kind: &str, fields: &str| {
        format!("{{apiVersion: builtin, kind: {kind}, metadata: {{name: a}}, {fields}}}")
    };
    directory.write_file(
        "app/kustomization.yaml",
        "buildMetadata: []\ncomponents: [nested]",
    );
    directory.write_file(
        "app/nested/patch.yaml",
        format_plugin("PatchTransformer", &format!("path: '{URL}'")),
    );
    directory.write_file(
        "app/nested/exec.yaml",
        "{apiVersion: example.com/v1, kind: Exec, metadata: {name: a}}",
    );
    directory.write_file(
        "app/nested/github.com/a/b/kustomization.yaml",
        "namePrefix: a",
    );
    directory.write_file(
        "app/nested/rewritten/patch.yaml",
        format_plugin("PatchTransformer", "path: local.yaml"),
    );
    directory.write_file(
        "app/nested/rewritten/kustomization.yaml",
        format!("resources: [patch.yaml]\npatches: [{{target: {{name: a}}, patch: '[{{op: add, path: /path, value: \"{URL}\"}}]'}}]"),
    );
    let run_with_field = |field: &str| {
        directory.write_file(
            "app/nested/kustomization.yaml",
            format!("kind: Component\n{}\n", field.replace("URL", URL)),
        );
        let mut command = build_pennant_command();
        command
            .current_dir(&directory.0)
            .env("PATH", directory.0.join("bin"));
        command
            .args(RENDER_ARGS.split(' '))
            .args(["-k", "app"])
            .run_to_completion()
            .expect_failure()
    };
    assert_contains_all(
        &run_with_field("commonAnnotations: {path: 'URL'}"),
        &["mock ran"],
    );
    let inline_generator = format!(
        "generators: [\"{}\"]",
        format_plugin("SecretGenerator", "envs: ['URL']")
    );
    let inline_helm = format!(
        "generators: [\"{}\"]",
        format_plugin("HelmChartInflationGenerator", "name: a")
    );
    for (field, location, cause) in [
        (
            "resources: ['URL']",
            "nested/kustomization.yaml:2: resources[0]",
            REMOTE_ERROR,
        ),
        ("Reſources: ['URL']", "Reſources[0]", REMOTE_ERROR),
        ("bases: [github.com/a/b]", "bases[0]", REMOTE_ERROR),
        (
            "components: ['git@example.invalid:a/b']",
            "components[0]",
            REMOTE_ERROR,
        ),
        ("crds: ['URL']", "crds[0]", REMOTE_ERROR),
        ("configurations: ['URL']", "configurations[0]", REMOTE_ERROR),
        ("openapi: {path: 'URL'}", "openapi.path", REMOTE_ERROR),
        ("patches: [{Path: 'URL'}]", "patches[0].Path", REMOTE_ERROR),
        (
            "patchesJson6902: [{path: 'URL'}]",
            "patchesJson6902[0].path",
            REMOTE_ERROR,
        ),
        (
            "patchesStrategicMerge: ['URL']",
            "patchesStrategicMerge[0]",
            REMOTE_ERROR,
        ),
        (
            "replacements: [{path: 'URL'}]",
            "replacements[0].path",
            REMOTE_ERROR,
        ),
        (
            "configMapGenerator: [{files: ['key=URL']}]",
            "configMapGenerator[0].files[0]",
            REMOTE_ERROR,
        ),
        (
            "secretGenerator: [{env: 'URL'}]",
            "secretGenerator[0].env",
            REMOTE_ERROR,
        ),
        ("validators: ['URL']", "validators[0]", REMOTE_ERROR),
        (
            "transformers: [patch.yaml]",
            "nested/patch.yaml:1: path",
            REMOTE_ERROR,
        ),
        (
            "transformers: [rewritten]",
            "rewritten/patch.yaml:1: path",
            REMOTE_ERROR,
        ),
        (
            &inline_generator,
            "nested/kustomization.yaml:2: envs[0]",
            REMOTE_ERROR,
        ),
        (
            "transformers: [exec.yaml]",
            "transformers[0]",
            "-k does not run the plugin Exec",
        ),
        (
            &inline_helm,
            "generators[0]",
            "-k does not run the plugin HelmChartInflationGenerator",
        ),
        (
            "helmCharts: [{name: a}]",
            "helmCharts",
            "-k does not run Helm",
        ),
    ] {
        assert_contains_all(&run_with_field(field), &[&format!("{location}: {cause}")]);
    }
}
