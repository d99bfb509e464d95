//! Tests `pennant diff` between two sets of files.

use super::{
    SECRET, TARGET_EU, TestDirectory, WEB_DEPLOYMENT, assert_contains_all, format_override_policy,
    format_propagation_policy, format_replicas_overrider,
};
use crate::harness::CommandOutput;

/// Diffs the sample application against a version in which the files in `edits` are replaced.
fn run_diff(edits: &[(&str, &str)], flags: &str) -> CommandOutput {
    run_diff_with_base(&TestDirectory::with_sample_application(), edits, flags)
}

fn run_diff_with_base(base: &TestDirectory, edits: &[(&str, &str)], flags: &str) -> CommandOutput {
    let directory = TestDirectory::from_files(&[]);
    for file in std::fs::read_dir(&base.0).unwrap().map(Result::unwrap) {
        std::fs::copy(file.path(), directory.0.join(file.file_name())).unwrap();
    }
    for (name, text) in edits {
        directory.write_file(name, text);
    }
    directory.run_pennant(&format!("diff -f . --base {} {flags}", base.0.display()))
}

#[track_caller]
fn expect_changes(output: CommandOutput) -> String {
    assert_eq!(output.exit_code, 1, "{output:?}");
    output.stdout
}

#[test]
fn diff_groups_clusters_with_equal_changes() {
    let base = TestDirectory::with_sample_application();
    assert_eq!(run_diff_with_base(&base, &[], "").expect_success(), "");
    base.write_file(
        "eu.yaml",
        format_override_policy(
            "eu",
            &[&format!("{TARGET_EU}, {}", format_replicas_overrider(5))],
        ),
    );
    assert_eq!(
        expect_changes(run_diff_with_base(
            &base,
            &[("web.yaml", &WEB_DEPLOYMENT.replace("1.27", "1.28"))],
            ""
        )),
        "\
update Deployment shop/web on eu-1, eu-2, us-1
  spec:
    template:
      spec:
        containers:
-       - image: nginx:1.27
+       - image: nginx:1.28
          name: app

3 to update, on 3 of 3 clusters.
"
    );
    let scaled = [(
        "web.yaml",
        &*WEB_DEPLOYMENT.replace("replicas: 2", "replicas: 4"),
    )];
    assert_contains_all(
        &expect_changes(run_diff_with_base(&base, &scaled, "")),
        &["web on us-1\n  spec:\n-   replicas: 2\n+   replicas: 4\n"],
    );
    assert_eq!(
        run_diff_with_base(&base, &scaled, "--cluster eu-1").expect_success(),
        ""
    );
}

#[test]
fn diff_reports_deletions_suspensions_and_orphans() {
    let narrowed = expect_changes(run_diff(
        &[(
            "policy.yaml",
            &format_propagation_policy("clusterAffinity: {exclude: [us-1]}"),
        )],
        "",
    ));
    assert_contains_all(
        &narrowed,
        &[
            "delete Deployment shop/web on us-1: the placement no longer",
            "2 to delete, on 1 of 3",
        ],
    );
    let removed = expect_changes(run_diff(&[("web.yaml", "")], ""));
    assert_contains_all(
        &removed,
        &["delete Deployment shop/web on eu-1, eu-2, us-1: the template is deleted"],
    );
    let omitted = expect_changes(run_diff(
        &[(
            "x.yaml",
            &format_override_policy("x", &[&format!("{TARGET_EU}, omit: true")]),
        )],
        "",
    ));
    assert_contains_all(
        &omitted,
        &["delete Deployment shop/web on eu-1, eu-2: an omit rule"],
    );

    for policy in [
        String::new(),
        format_propagation_policy("clusterAffinity: {clusterNames: [typo]}"),
    ] {
        let suspended = expect_changes(run_diff(&[("policy.yaml", &policy)], ""));
        assert_contains_all(
            &suspended,
            &[
                "suspend Deployment shop/web on eu-1, eu-2, us-1",
                "6 to suspend, on",
            ],
        );
    }
    let base = TestDirectory::with_sample_application();
    base.write_file(
        "shop.yaml",
        "{apiVersion: v1, kind: Namespace, metadata: {name: shop}}",
    );
    assert_contains_all(
        &expect_changes(run_diff_with_base(&base, &[("shop.yaml", "")], "")),
        &["orphan Namespace shop on eu-1"],
    );
}

#[test]
fn diff_keeps_matched_policy_when_another_is_added() {
    let second_policy = format_propagation_policy("clusterAffinity: {clusterNames: [eu-1]}")
        .replace("name: shop,", "name: a,");
    assert_eq!(
        run_diff(&[("rival.yaml", &second_policy)], "").expect_success(),
        ""
    );
}

#[test]
fn diff_masks_secret_values_and_lists_changed_keys() {
    let edit = [
        ("keys.yaml", &*SECRET.replace("hunter2", "swordfish")),
        ("new.yaml", &*SECRET.replace("keys", "more")),
    ];
    for format in ["text", "markdown"] {
        let text = expect_changes(run_diff(&edit, &format!("-o {format}")));
        assert_contains_all(
            &text,
            &[
                "-   token: \"*** (before)\"",
                "+   token: \"*** (after)\"",
                "+   user: \"***\"",
            ],
        );
        assert!(
            ["hunter2", "swordfish", "aHVudGVyMg", "c3dvcmRmaXNo", "YW5u"]
                .iter()
                .all(|secret_value| !text.contains(secret_value)),
            "{text}"
        );
    }
    assert_contains_all(
        &expect_changes(run_diff(&edit, "--show-secrets")),
        &["-   token: aHVudGVyMg==", "+   token: c3dvcmRmaXNo"],
    );
}

#[test]
fn diff_escapes_user_text_in_markdown() {
    let web = WEB_DEPLOYMENT
        .replace("team: a", r#"team: "a\n```\n\e[31m<b>""#)
        .replace("name: web,", "name: 'w|<i>',");
    let text = expect_changes(run_diff(&[("new.yaml", &web)], "-o markdown"));
    assert_contains_all(
        &text,
        &[
            "**3 to create, on 3 of 3 clusters.**",
            "| create | Deployment shop/w&#124;&#60;i&#62; | eu-1",
        ],
    );
    assert!(
        text.contains("\n````diff\n")
            && text.ends_with("\n````\n\n</details>\n")
            && !text.contains('\u{1b}'),
        "{text}"
    );
    assert_eq!(
        run_diff(&[], "-o markdown").expect_success(),
        "**No changes on any cluster.**\n"
    );
}

#[test]
fn diff_exits_with_code_2_on_error() {
    let failing_policy = format_override_policy(
        "x",
        &["overriders: {plaintext: [{operator: remove, path: /spec/absent}]}"],
    );
    for (content, error) in [
        (
            &*failing_policy,
            "./x.yaml:7: Deployment shop/web for clusters",
        ),
        ("kind: [", "./x.yaml:"),
    ] {
        let output = run_diff(&[("x.yaml", content)], "");
        assert_eq!(output.exit_code, 2);
        assert_contains_all(&output.stderr, &[error]);
    }
    assert_eq!(run_diff(&[], "--cluster eu").exit_code, 2);
    assert_eq!(
        TestDirectory::with_sample_application()
            .run_pennant("diff")
            .exit_code,
        2
    );
}
