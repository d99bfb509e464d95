//! Tests of `render`, `diff`, `explain` and `lint`, offline and against a live hub.

mod diff;
mod explain;
mod lint;
mod live;
mod render;

use std::fs;
use std::path::PathBuf;

use serde_json::Value;

use crate::harness::{CommandOutput, CommandRunner, build_pennant_command, create_temp_directory};

pub const CLUSTERS: &str = "\
apiVersion: cluster.karmada.io/v1alpha1
kind: ClusterList
items:
- {metadata: {name: eu-1, labels: {tier: large}}, spec: {region: eu}}
- {metadata: {name: eu-2, labels: {tier: small}}, spec: {region: eu}}
- {metadata: {name: us-1, labels: {tier: small}}, spec: {region: us}}
";

pub const WEB_DEPLOYMENT: &str = "\
apiVersion: apps/v1
kind: Deployment
metadata: {name: web, namespace: shop}
spec:
  replicas: 2
  selector: {matchLabels: {app: web}}
  template:
    metadata: {labels: {app: web}, annotations: {team: a}}
    spec:
      containers:
      - {name: app, image: nginx:1.27, env: [{name: MODE, value: plain}]}
";

pub const SECRET: &str = "{apiVersion: v1, kind: Secret, metadata: {name: keys, namespace: shop}, \
                          stringData: {token: hunter2, user: ann}}";

/// Formats a PropagationPolicy for the Deployments and Secrets in the namespace shop.
pub fn format_propagation_policy(placement: &str) -> String {
    format!(
        "apiVersion: policy.karmada.io/v1alpha1
kind: PropagationPolicy
metadata: {{name: shop, namespace: shop}}
spec:
  resourceSelectors:
  - {{apiVersion: apps/v1, kind: Deployment}}
  - {{apiVersion: v1, kind: Secret}}
  placement: {{{placement}}}
"
    )
}

/// Formats an OverridePolicy for the Deployments in shop. `rules[i]` is on line `7 + i`.
pub fn format_override_policy(name: &str, rules: &[&str]) -> String {
    let rules: String = rules
        .iter()
        .map(|rule| format!("  - {{{rule}}}\n"))
        .collect();
    format!(
        "apiVersion: policy.karmada.io/v1alpha1
kind: OverridePolicy
metadata: {{name: {name}, namespace: shop}}
spec:
  resourceSelectors: [{{apiVersion: apps/v1, kind: Deployment}}]
  overrideRules:
{rules}"
    )
}

pub const TARGET_EU: &str = "targetCluster: {fieldSelector: {matchExpressions: [{key: region, operator: In, values: [eu]}]}}";

/// Formats `overriders` that set `spec.replicas` to `count`.
pub fn format_replicas_overrider(count: u32) -> String {
    format!(
        "overriders: {{plaintext: [{{path: /spec/replicas, operator: replace, value: {count}}}]}}"
    )
}

/// A temporary directory of manifests, used as the working directory of commands.
pub struct TestDirectory(pub PathBuf);

impl TestDirectory {
    pub fn from_files(files: &[(&str, &str)]) -> Self {
        let directory = Self(create_temp_directory("files"));
        for (name, text) in files {
            directory.write_file(name, text);
        }
        directory
    }

    /// Creates three clusters, a Deployment, a Secret, and a policy that propagates both to all.
    pub fn with_sample_application() -> Self {
        let policy = format_propagation_policy("");
        Self::from_files(&[
            ("clusters.yaml", CLUSTERS),
            ("web.yaml", WEB_DEPLOYMENT),
            ("keys.yaml", SECRET),
            ("policy.yaml", &policy),
        ])
    }

    pub fn write_file(&self, name: &str, content: impl AsRef<[u8]>) {
        let path = self.0.join(name);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, content).unwrap();
    }

    /// Runs `pennant` with the whitespace-separated `arguments`.
    pub fn run_pennant(&self, arguments: &str) -> CommandOutput {
        build_pennant_command()
            .current_dir(&self.0)
            .args(arguments.split_whitespace())
            .run_to_completion()
    }

    /// Renders the files in the directory for `cluster`.
    #[track_caller]
    pub fn render_cluster(&self, cluster: &str) -> Vec<Value> {
        parse_list_items(
            &self
                .run_pennant(&format!("render -f . --cluster {cluster} -o json"))
                .expect_success(),
        )
    }
}

/// Parses a JSON `List` and returns its items.
#[track_caller]
pub fn parse_list_items(list: &str) -> Vec<Value> {
    let list: Value = serde_json::from_str(list).unwrap();
    assert_eq!(
        (&list["apiVersion"], &list["kind"]),
        (&"v1".into(), &"List".into())
    );
    list["items"].as_array().unwrap().clone()
}

#[track_caller]
pub fn assert_contains_all(text: &str, substrings: &[&str]) {
    for substring in substrings {
        assert!(
            text.contains(substring),
            "expected {substring:?} in:\n{text}"
        );
    }
}
