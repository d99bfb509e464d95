//! End-to-end rendering tests that use the fictional `ledger` engine.

mod admission;
mod agent;
mod objects;
mod platform;
mod postgresql;
mod records;
mod templates;

use serde_json::{Value, json};

use super::rendered_database::DatabaseRenderResult;
use super::*;
use crate::api::FieldError;
use crate::api::object::ObjectExt;
use crate::manifest::{self, parse_yaml};

pub(crate) const COMPONENT_POINTER: &str = "/spec/componentSpecs/0";
const COMPONENT_DEFINITION_POINTER: &str = "/spec/componentDefs/0";

/// The `ledger` ClusterDefinition with its templates, and the database `books`.
#[derive(Clone)]
pub(crate) struct RenderFixture {
    pub(crate) objects: Vec<Value>,
    pub(crate) database: Value,
}

impl RenderFixture {
    pub(crate) fn new() -> Self {
        let documents = manifest::parse_manifests(
            "ledger",
            include_str!("../../../tests/it/databases/ledger.yaml"),
        )
        .unwrap();
        let database = "
            apiVersion: apps.kubeblocks.io/v1alpha1
            kind: Cluster
            metadata: {name: books, namespace: shop, uid: first}
            spec:
              clusterDefinitionRef: ledger
              clusterVersionRef: ledger-1
              terminationPolicy: Halt
              componentSpecs:
              - name: main
                componentDefRef: server
                replicas: 2
                resources: {limits: {memory: 1Gi}}
                volumeClaimTemplates:
                - {name: data, spec: {accessModes: [ReadWriteOnce], resources: {requests: \
                        {storage: 2Gi}}}}";
        let objects = documents
            .into_iter()
            .map(|document| document.object)
            .collect();
        Self {
            objects,
            database: parse_yaml(database).unwrap(),
        }
    }

    /// Applies the YAML merge patch `patch` to the database at the JSON Pointer `pointer`.
    pub(crate) fn patch_database(mut self, pointer: &str, patch: &str) -> Self {
        json_patch::merge(
            self.database.pointer_mut(pointer).unwrap(),
            &parse_yaml(patch).unwrap(),
        );
        self
    }

    fn patch_component(self, patch: &str) -> Self {
        self.patch_database(COMPONENT_POINTER, patch)
    }

    /// Applies the YAML merge patch `patch` to the first object of `kind` at the JSON Pointer
    /// `pointer`.
    fn patch_object(mut self, kind: &str, pointer: &str, patch: &str) -> Self {
        let object = self
            .objects
            .iter_mut()
            .find(|object| object.kind() == kind)
            .unwrap();
        json_patch::merge(
            object.pointer_mut(pointer).unwrap(),
            &parse_yaml(patch).unwrap(),
        );
        self
    }

    pub(crate) fn patch_component_definition(self, patch: &str) -> Self {
        self.patch_object("ClusterDefinition", COMPONENT_DEFINITION_POINTER, patch)
    }

    pub(crate) fn with_object(mut self, object: &str) -> Self {
        self.objects.push(parse_yaml(object).unwrap());
        self
    }

    fn with_proxy(mut self) -> Self {
        let components = self.database["spec"]["componentSpecs"]
            .as_array_mut()
            .unwrap();
        components.push(json!({"name": "front", "componentDefRef": "proxy"}));
        self
    }

    fn build_catalog(&self) -> DatabaseCatalog {
        self.objects.iter().collect()
    }

    fn try_render_database(&self) -> DatabaseRenderResult {
        render_database(&self.database, &self.build_catalog())
    }

    #[track_caller]
    fn render_database(&self) -> RenderedDatabase {
        self.try_render_database().rendered.unwrap()
    }

    #[track_caller]
    fn collect_errors(&self) -> Vec<String> {
        format_errors(
            &self
                .try_render_database()
                .rendered
                .err()
                .expect("rendering should fail")
                .0,
        )
    }

    #[track_caller]
    fn render_objects(&self) -> RenderedObjects {
        self.render_database_with_secrets(&GeneratedSecrets::new_placeholder())
    }

    #[track_caller]
    fn render_database_with_secrets(&self, generated: &GeneratedSecrets) -> RenderedObjects {
        let rendered = self.render_database();
        let mut objects = rendered.objects.clone();
        let secrets = rendered.render_secrets(generated).unwrap();
        rendered.finalize_stateful_sets(&mut objects).unwrap();
        let substitute_values = |object: &Value| {
            rendered.substitute_member_values(
                &object.to_key(),
                &object.to_string(),
                generated,
                &secrets,
            )
        };
        RenderedObjects(
            secrets
                .iter()
                .chain(&objects)
                .map(|object| serde_json::from_str(&substitute_values(object)).unwrap())
                .collect(),
        )
    }
}

#[derive(Debug, PartialEq)]
pub(crate) struct RenderedObjects(pub Vec<Value>);

impl RenderedObjects {
    /// Returns null if the object does not exist.
    fn get(&self, kind: &str, name: &str) -> &Value {
        self.0
            .iter()
            .find(|object| object.kind() == kind && object.name() == name)
            .unwrap_or(&Value::Null)
    }

    fn get_stateful_set(&self) -> &Value {
        self.get("StatefulSet", "books-main")
    }

    fn get_pod_template(&self) -> &Value {
        &self.get_stateful_set()["spec"]["template"]
    }

    fn decode_group_spec(&self) -> ReplicaGroupSpec {
        ReplicaGroupSpec::from_stateful_set(self.get_stateful_set())
            .unwrap()
            .unwrap()
    }

    pub(crate) fn decode_credential(&self) -> spec::StringMap {
        catalog::extract_text_data(self.get("Secret", "books-conn-credential"))
    }
}

fn format_errors(errors: &[FieldError]) -> Vec<String> {
    errors.iter().map(FieldError::to_string).collect()
}

/// Asserts that each of `lines` starts with the prefix at the same index.
#[track_caller]
fn assert_line_prefixes(lines: &[String], prefixes: &[&str]) {
    let is_match = lines.len() == prefixes.len()
        && lines
            .iter()
            .zip(prefixes)
            .all(|(line, prefix)| line.starts_with(prefix));
    assert!(is_match, "expected {prefixes:#?}, got {lines:#?}");
}

#[track_caller]
fn assert_equals_yaml(actual: &Value, expected: &str) {
    assert_eq!(actual, &parse_yaml(expected).unwrap());
}
