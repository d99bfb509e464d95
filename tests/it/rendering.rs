//! Replica division, API server defaults, sanitization, and CRD subresources.

mod custom_kinds;
mod defaults;
mod division;
mod pruning;

use std::collections::BTreeMap;
use std::sync::LazyLock;

use jiff::Timestamp;
use pennant::api::binding;
use pennant::api::object::{ObjectExt, ObjectKey};
use pennant::manifest::parse_yaml;
use pennant::propagation::plan::{PlannedTemplate, PropagationPlan, plan_all_objects};
use serde_json::{Value, json};

use crate::harness::TestHub;

static HUB: LazyLock<TestHub> = LazyLock::new(TestHub::start_with_members);

const DIVIDED_PLACEMENT: &str = "replicaScheduling: {}";

/// Parses `fields`, the entries of a flow-style YAML map.
fn parse_fields(fields: &str) -> Value {
    parse_yaml(&format!("{{{fields}}}")).unwrap()
}

/// Builds an object. `kind` includes the API version, as in `apps/v1/Deployment`.
fn build_object(kind: &str, namespace: &str, name: &str, fields: &str) -> Value {
    let (api_version, kind) = kind.rsplit_once('/').unwrap();
    let mut object = json!({"apiVersion": api_version, "kind": kind, "metadata": {"name": name}});
    if !namespace.is_empty() {
        object["metadata"]["namespace"] = namespace.into();
    }
    json_patch::merge(&mut object, &parse_fields(fields));
    object
}

/// A policy of `kind`, or of its cluster-scoped counterpart, that selects `template`.
fn build_policy(kind: &str, template: &Value, spec: &str) -> Value {
    let scope = if template.namespace().is_empty() {
        "Cluster"
    } else {
        ""
    };
    let kind = format!("policy.karmada.io/v1alpha1/{scope}{kind}");
    let mut policy = build_object(
        &kind,
        template.namespace(),
        template.name(),
        &format!("spec: {{{spec}}}"),
    );
    policy["spec"]["resourceSelectors"] = json!([{"apiVersion": template.api_version(), "kind": template.kind(), "name": template.name()}]);
    policy
}

fn build_propagation_policy(template: &Value, placement: &str) -> Value {
    build_policy(
        "PropagationPolicy",
        template,
        &format!("placement: {{{placement}}}"),
    )
}

fn build_override_policy(template: &Value, rule: &str) -> Value {
    build_policy(
        "OverridePolicy",
        template,
        &format!("overrideRules: [{{{rule}}}]"),
    )
}

fn build_cluster(name: &str, fields: &str) -> Value {
    build_object("cluster.karmada.io/v1alpha1/Cluster", "", name, fields)
}

/// The CRD of the kind `Widget` in `group`, with `fields` in its only version.
fn build_crd(group: &str, fields: &str) -> Value {
    let spec = format!(
        "spec: {{group: {group}, scope: Namespaced, names: {{kind: Widget, plural: widgets}}, \
         versions: [{{name: v1, served: true, storage: true, {fields}}}]}}"
    );
    build_object(
        "apiextensions.k8s.io/v1/CustomResourceDefinition",
        "",
        &format!("widgets.{group}"),
        &spec,
    )
}

/// Plans one template offline, and stores its binding between plans as a hub does.
struct OfflinePlanner {
    key: ObjectKey,
    objects: BTreeMap<ObjectKey, Value>,
}

impl OfflinePlanner {
    /// A planner with the clusters eu and us, `template`, and a policy with `placement`.
    fn new(template: &Value, placement: &str) -> Self {
        let mut planner = Self {
            key: template.to_key(),
            objects: BTreeMap::new(),
        };
        for object in [
            build_cluster("eu", ""),
            build_cluster("us", ""),
            template.clone(),
        ] {
            planner.insert_object(object);
        }
        planner.insert_object(build_propagation_policy(template, placement));
        planner
    }

    fn insert_object(&mut self, object: Value) -> &mut Self {
        self.objects.insert(object.to_key(), object);
        self
    }

    fn get_binding(&mut self) -> &mut Value {
        self.objects
            .values_mut()
            .find(|object| object.kind().ends_with("ResourceBinding"))
            .unwrap()
    }

    fn plan_template(&mut self) -> PropagationPlan {
        let plan_set = plan_all_objects(self.objects.values().cloned(), Timestamp::now());
        assert!(
            plan_set.validation_errors.is_empty(),
            "{:?}",
            plan_set.validation_errors
        );
        let PlannedTemplate { plan, .. } = plan_set
            .templates
            .into_iter()
            .find(|entry| entry.template.key == self.key)
            .unwrap();
        self.insert_object(binding::build_binding_manifest(
            &self.key,
            plan.binding.as_ref().unwrap(),
        ));
        plan
    }

    /// Plans, and returns the manifest for eu.
    #[track_caller]
    fn render_manifest(&mut self) -> Value {
        let plan = self.plan_template();
        let group = plan.find_group("eu").unwrap();
        group
            .manifests()
            .first()
            .unwrap_or_else(|| panic!("{:?}", group.outcome))
            .parse_object()
    }

    /// Plans, and formats the `spec` values of `fields` on each cluster, as `eu=1/3 us=suspended`.
    fn describe_spec_fields(&mut self, fields: &[&str]) -> String {
        let plan = self.plan_template();
        let mut lines = Vec::new();
        for group in &plan.groups {
            let values = match group.manifests() {
                [manifest] => fields
                    .iter()
                    .map(|field| manifest.parse_object()["spec"][field].to_string())
                    .collect(),
                _ => vec![
                    if group.is_suspended() {
                        "suspended"
                    } else {
                        "omitted"
                    }
                    .to_owned(),
                ],
            };
            lines.extend(
                group
                    .iter_cluster_names()
                    .map(|name| format!("{name}={}", values.join("/"))),
            );
        }
        lines.sort();
        lines.join(" ")
    }

    /// Runs an offline command on `objects`, and returns its standard output.
    #[track_caller]
    fn run_command(&self, arguments: &[&str]) -> String {
        let path = write_manifests(self.objects.values());
        crate::harness::run_pennant(&[arguments, &["-f", &path]].concat()).expect_success()
    }
}

/// Writes `objects` to a new file, and returns its path.
fn write_manifests<'a>(objects: impl IntoIterator<Item = &'a Value>) -> String {
    let path = crate::harness::create_temp_directory("rendering").join("manifests.yaml");
    let documents: Vec<_> = objects.into_iter().map(Value::to_string).collect();
    std::fs::write(&path, format!("---\n{}\n", documents.join("\n---\n"))).unwrap();
    path.to_str().unwrap().to_owned()
}
