//! Tests of manifest and kustomization loading, compared with the real kubectl and kustomize.

mod builtin;
mod files;
mod kubectl;
mod kustomize;

use serde_json::Value;

use crate::preview::{TestDirectory, parse_list_items};

/// One cluster, and a policy that propagates all Widgets, ConfigMaps and CRDs to it.
const FLEET: &str = "\
{apiVersion: cluster.karmada.io/v1alpha1, kind: Cluster, metadata: {name: one}}
---
apiVersion: policy.karmada.io/v1alpha1
kind: ClusterPropagationPolicy
metadata: {name: all}
spec:
  placement: {}
  resourceSelectors:
  - {apiVersion: example.com/v1, kind: Widget}
  - {apiVersion: v1, kind: ConfigMap}
  - {apiVersion: apiextensions.k8s.io/v1, kind: CustomResourceDefinition}
";
const RENDER_ARGS: &str = "render --cluster one -o json -f fleet.yaml";

fn create_fleet_directory() -> TestDirectory {
    TestDirectory::from_files(&[("fleet.yaml", FLEET)])
}

/// Renders the objects that `flags` load, sorted by name.
#[track_caller]
fn load_objects(directory: &TestDirectory, flags: &str) -> Vec<Value> {
    parse_list_items(
        &directory
            .run_pennant(&format!("{RENDER_ARGS} {flags}"))
            .expect_success(),
    )
}

/// Formats the `apiVersion`, `kind` and `metadata` of a Widget.
fn format_widget_header(name: &str) -> String {
    format!(
        "apiVersion: example.com/v1\nkind: Widget\nmetadata: {{name: {name}, namespace: shop}}\n"
    )
}
