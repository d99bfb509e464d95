//! Corrects the defaults that the hub's API server added to a template, where they would make the
//! rendered manifest invalid.
//!
//! A default that was derived from an overridden field is recomputed. Removing it is not enough,
//! since a member never clears a default that no field manager owns. A default that the member's
//! schema may lack is removed.

use serde_json::{Value, json};

use super::definition::{LIST_MAP_KEYS, get_field_schema, is_defaulted_from};
use super::provenance::{ItemFinder, TemplateNode};
use super::{
    FieldProvenance, InterpreterRegistry, get_group_and_kind, get_pod_spec_path, parse_image_tag,
};
use crate::api::budget;
use crate::api::object::{GroupKind, as_items};

/// The fields of built-in kinds that are preserved if the user set their default value explicitly.
/// The alias `serviceAccount` and the union member `rollingUpdate` are excluded: neither is valid
/// in isolation.
pub(super) const DEFAULTED_FIELDS: [&str; 21] = [
    "apiGroup",
    "backoffLimit",
    "completions",
    "dataSource",
    "dataSourceRef",
    "default",
    "defaultRequest",
    "emptyDir",
    "hostPort",
    "imagePullPolicy",
    "maxUnavailable",
    "persistentVolumeClaimRetentionPolicy",
    "podReplacementPolicy",
    "policyTypes",
    "pullPolicy",
    "requests",
    "seLinuxMount",
    "selector",
    "serviceAccountName",
    "sessionAffinityConfig",
    "targetPort",
];

/// A defaulted field that older Kubernetes versions reject as unknown.
struct VersionedField {
    kind: (&'static str, &'static str),
    parent_pointer: &'static str,
    name: &'static str,
    /// The first Kubernetes 1.x minor version whose schema has the field.
    min_minor_version: u32,
    get_default: fn(&Value) -> Value,
}

const VERSIONED_FIELDS: [VersionedField; 4] = [
    VersionedField {
        kind: ("apps", "StatefulSet"),
        parent_pointer: "/spec",
        name: "persistentVolumeClaimRetentionPolicy",
        min_minor_version: 23,
        get_default: |_| json!({"whenDeleted": "Retain", "whenScaled": "Retain"}),
    },
    VersionedField {
        kind: ("apps", "StatefulSet"),
        parent_pointer: "/spec/updateStrategy/rollingUpdate",
        name: "maxUnavailable",
        min_minor_version: 24,
        get_default: |_| json!(1),
    },
    VersionedField {
        kind: ("storage.k8s.io", "CSIDriver"),
        parent_pointer: "/spec",
        name: "seLinuxMount",
        min_minor_version: 25,
        get_default: |_| json!(false),
    },
    VersionedField {
        kind: ("batch", "Job"),
        parent_pointer: "/spec",
        name: "podReplacementPolicy",
        min_minor_version: 28,
        get_default: get_pod_replacement_policy,
    },
];

/// The minor version of `kubernetes_version` (27 for `v1.27.3`), if that version lacks a defaulted
/// field of `kind`.
pub(crate) fn find_outdated_version(kind: &GroupKind, kubernetes_version: &str) -> Option<u32> {
    let fields = VERSIONED_FIELDS
        .iter()
        .filter(|field| kind.is_group_kind(field.kind.0, field.kind.1));
    let min_minor_version = fields.map(|field| field.min_minor_version).max()?;
    kubernetes_version
        .split('.')
        .nth(1)?
        .parse()
        .ok()
        .filter(|minor| *minor < min_minor_version)
}

/// Whether [`resolve_defaults`] has a rule for the kind of `object`.
pub(super) fn has_built_in_defaults(object: &Value) -> bool {
    matches!(
        get_group_and_kind(object),
        (
            "",
            "Pod" | "ReplicationController" | "Service" | "PersistentVolumeClaim" | "LimitRange"
        ) | (
            "apps",
            "Deployment" | "DaemonSet" | "StatefulSet" | "ReplicaSet"
        ) | ("batch", "Job" | "CronJob")
            | ("networking.k8s.io", "NetworkPolicy")
            | (
                "rbac.authorization.k8s.io",
                "RoleBinding" | "ClusterRoleBinding"
            )
            | ("storage.k8s.io", "CSIDriver")
    )
}

/// The override rules that were applied to a template.
pub(crate) trait AppliedOverrides {
    /// Whether no rule was applied.
    fn is_empty(&self) -> bool;

    /// Whether a rule may have written a field called `name`, even with an unchanged value.
    fn has_written_field(&self, name: &str) -> bool;
}

/// The inputs that a manifest was rendered from.
#[derive(Clone, Copy)]
pub(crate) struct RenderInputs<'a> {
    /// The resource template, before overrides.
    pub(crate) template: &'a Value,
    /// The fields of `template` that the user set explicitly.
    pub(crate) provenance: &'a FieldProvenance,
    /// The override rules that were applied to `template`.
    pub(crate) applied_rules: &'a dyn AppliedOverrides,
    /// The result of [`find_outdated_version`] for the member.
    pub(crate) outdated_version: Option<u32>,
}

/// Corrects the hub's defaults in `rendered`. Returns whether `rendered` changed.
pub(crate) fn resolve_defaults(
    rendered: &mut Value,
    inputs: RenderInputs,
    interpreters: &InterpreterRegistry,
) -> bool {
    let root = TemplateNode::new(inputs.template);
    let mut resolver = DefaultsResolver {
        inputs,
        has_changed: false,
    };
    if let Some(crd_version) = interpreters.get_crd_version(inputs.template) {
        resolver.remove_schema_defaults(rendered, root, &crd_version.schema, &[]);
    } else if has_built_in_defaults(inputs.template) {
        if !inputs.applied_rules.is_empty() {
            resolver.derive_defaults(rendered, root);
        }
        if let Some(minor_version) = inputs.outdated_version {
            resolver.remove_versioned_defaults(rendered, root, minor_version);
        }
    }
    resolver.has_changed
}

struct DefaultsResolver<'a> {
    inputs: RenderInputs<'a>,
    has_changed: bool,
}

impl DefaultsResolver<'_> {
    fn is_overridden(&self, name: &str) -> bool {
        // Each call searches all rules. Past the limit, the render fails whatever the result is.
        budget::check_cpu_time().is_err() || self.inputs.applied_rules.has_written_field(name)
    }

    /// Whether the field `name` of `parent`, which has its default value, was set by neither the
    /// user nor an override.
    fn is_hub_default(&self, parent: TemplateNode, name: &str) -> bool {
        let node = parent.get_field(name);
        let provenance = self.inputs.provenance;
        let is_explicit = match DEFAULTED_FIELDS.contains(&name) {
            true => provenance.is_explicit(node),
            false => provenance.is_from_file() && node.value.is_null(),
        };
        !is_explicit && !self.is_overridden(name)
    }

    /// Sets `parent[name]`, or removes the field if `value` is null.
    fn set_field(&mut self, parent: &mut Value, name: &str, value: Value) {
        let Some(parent) = parent.as_object_mut() else {
            return;
        };
        match value {
            Value::Null => parent.remove(name),
            value => parent.insert(name.to_owned(), value),
        };
        self.has_changed = true;
    }

    /// Recomputes `rendered[name]` if it equals the default that `get_default` derives from
    /// `source`.
    fn derive_field(
        &mut self,
        rendered: &mut Value,
        source: TemplateNode,
        name: &str,
        get_default: impl Fn(&Value) -> Value,
    ) {
        let stored = &source.value[name];
        if !source.value.is_object()
            || rendered[name] != *stored
            || get_default(source.value) != *stored
        {
            return;
        }
        let expected = get_default(rendered);
        if expected != *stored && self.is_hub_default(source, name) {
            self.set_field(rendered, name, expected);
        }
    }

    /// Recomputes two fields that the API server defaults from each other.
    fn derive_aliases(
        &mut self,
        rendered: &mut Value,
        source: TemplateNode,
        [first, second]: [&str; 2],
    ) {
        self.derive_field(rendered, source, first, |parent| parent[second].clone());
        self.derive_field(rendered, source, second, |parent| parent[first].clone());
    }

    /// Recomputes the entries of the map `name`. The API server copies a missing entry from the
    /// first map in `origins` that has its key.
    fn derive_entries(
        &mut self,
        rendered: &mut Value,
        source: TemplateNode,
        name: &str,
        origins: &[&str],
    ) {
        let stored_map = source.get_field(name);
        for (key, stored) in stored_map.value.as_object().into_iter().flatten() {
            let get_default = |parent: &Value| {
                origins
                    .iter()
                    .find_map(|origin| parent[origin].get(key).cloned())
            };
            let expected = get_default(rendered).unwrap_or_default();
            if rendered[name][key] == *stored
                && expected != *stored
                && get_default(source.value).as_ref() == Some(stored)
                && !self
                    .inputs
                    .provenance
                    .is_explicit(stored_map.get_field(key))
                && !self.is_overridden(name)
            {
                self.set_field(&mut rendered[name], key, expected);
            }
        }
    }

    fn derive_defaults(&mut self, rendered: &mut Value, root: TemplateNode) {
        let kind = get_group_and_kind(root.value);
        let is_controller = kind == ("", "ReplicationController");
        if let Some(pointer) =
            get_pod_spec_path(root.value).or(is_controller.then_some("/spec/template/spec"))
        {
            visit_field(rendered, root, pointer, |pod, source| {
                self.derive_pod_template_defaults(pod, source)
            });
        }
        visit_items(rendered, root, "/subjects", |subject, source| {
            self.derive_field(
                subject,
                source,
                "apiGroup",
                |subject| match subject["kind"].as_str() {
                    Some("User" | "Group") => json!("rbac.authorization.k8s.io"),
                    _ => Value::Null,
                },
            );
        });
        visit_field(rendered, root, "/spec", |spec, source| match kind {
            ("", "Pod") => self.derive_pod_defaults(spec, source),
            ("", "ReplicationController") => {
                self.derive_field(spec, source, "selector", |spec| {
                    spec["template"]["metadata"]["labels"].clone()
                });
            }
            ("", "Service") => self.derive_service_defaults(spec, source),
            ("", "PersistentVolumeClaim") => {
                self.derive_aliases(spec, source, ["dataSource", "dataSourceRef"])
            }
            ("", "LimitRange") => visit_items(spec, source, "/limits", |limit, source| {
                self.derive_entries(limit, source, "default", &["max"]);
                self.derive_entries(limit, source, "defaultRequest", &["default", "min"]);
            }),
            ("apps", "Deployment") => {
                self.derive_strategy(
                    spec,
                    source,
                    "/strategy",
                    &json!({"maxSurge": "25%", "maxUnavailable": "25%"}),
                );
            }
            ("apps", "DaemonSet") => {
                self.derive_strategy(
                    spec,
                    source,
                    "/updateStrategy",
                    &json!({"maxSurge": 0, "maxUnavailable": 1}),
                );
            }
            ("apps", "StatefulSet") => {
                // The second value is the default if the feature gate MaxUnavailableStatefulSet is
                // on.
                for default in [
                    json!({"partition": 0}),
                    json!({"partition": 0, "maxUnavailable": 1}),
                ] {
                    self.derive_strategy(spec, source, "/updateStrategy", &default);
                }
            }
            ("batch", "Job") => self.derive_job_defaults(spec, source),
            ("networking.k8s.io", "NetworkPolicy") => self.derive_policy_types(spec, source),
            _ => {}
        });
    }

    fn derive_pod_template_defaults(&mut self, pod: &mut Value, source: TemplateNode) {
        self.derive_aliases(pod, source, ["serviceAccountName", "serviceAccount"]);
        for pointer in CONTAINER_LISTS {
            visit_items(pod, source, pointer, |container, source| {
                self.derive_field(container, source, "imagePullPolicy", |container| {
                    get_pull_policy(&container["image"])
                });
            });
        }
        visit_items(pod, source, "/volumes", |volume, source| {
            visit_field(volume, source, "/image", |image, source| {
                self.derive_field(image, source, "pullPolicy", |image| {
                    get_pull_policy(&image["reference"])
                });
            });
            self.derive_field(volume, source, "emptyDir", |volume| {
                let mut names = volume
                    .as_object()
                    .into_iter()
                    .flat_map(|fields| fields.keys());
                if names.all(|name| name == "name" || name == "emptyDir") {
                    json!({})
                } else {
                    Value::Null
                }
            });
        });
    }

    /// Recomputes the defaults that the API server sets on a Pod but not on a pod template.
    fn derive_pod_defaults(&mut self, pod: &mut Value, source: TemplateNode) {
        let had_host_network = source.value["hostNetwork"] == true;
        let has_host_network = pod["hostNetwork"] == true;
        for pointer in CONTAINER_LISTS {
            visit_items(pod, source, pointer, |container, source| {
                visit_field(container, source, "/resources", |resources, source| {
                    self.derive_entries(resources, source, "requests", &["limits"]);
                });
                visit_items(container, source, "/ports", |port, source| {
                    let stored = &source.value["hostPort"];
                    let expected = if has_host_network {
                        port["containerPort"].clone()
                    } else {
                        Value::Null
                    };
                    let is_derived = had_host_network && *stored == source.value["containerPort"];
                    let is_stale = is_derived && port["hostPort"] == *stored && expected != *stored;
                    if is_stale && self.is_hub_default(source, "hostPort") {
                        self.set_field(port, "hostPort", expected);
                    }
                });
            });
        }
    }

    /// Defaults that depend on `spec.type` are handled by `sanitize_service`.
    fn derive_service_defaults(&mut self, spec: &mut Value, source: TemplateNode) {
        visit_items(spec, source, "/ports", |port, source| {
            self.derive_field(port, source, "targetPort", |port| port["port"].clone());
        });
        self.derive_field(spec, source, "sessionAffinityConfig", |spec| {
            match spec["sessionAffinity"].as_str() {
                Some("ClientIP") => json!({"clientIP": {"timeoutSeconds": 10800}}),
                _ => Value::Null,
            }
        });
    }

    fn derive_strategy(
        &mut self,
        spec: &mut Value,
        source: TemplateNode,
        pointer: &str,
        default: &Value,
    ) {
        visit_field(spec, source, pointer, |strategy, source| {
            self.derive_field(
                strategy,
                source,
                "rollingUpdate",
                |strategy| match strategy["type"].as_str() {
                    None | Some("RollingUpdate") => default.clone(),
                    Some(_) => Value::Null,
                },
            );
        });
    }

    fn derive_job_defaults(&mut self, spec: &mut Value, source: TemplateNode) {
        self.derive_field(
            spec,
            source,
            "podReplacementPolicy",
            get_pod_replacement_policy,
        );
        self.derive_field(spec, source, "backoffLimit", |spec| {
            json!(if spec["backoffLimitPerIndex"].is_null() {
                6
            } else {
                i32::MAX
            })
        });
        // A Job without `completions` is a work queue, so the value is removed only if the user is
        // known to have omitted it.
        if source.value["completions"] == 1
            && self
                .inputs
                .provenance
                .is_omitted(source.get_field("completions"))
        {
            self.derive_field(spec, source, "completions", |spec| {
                json!((spec["parallelism"] == 1).then_some(1))
            });
        }
    }

    fn derive_policy_types(&mut self, spec: &mut Value, source: TemplateNode) {
        let has_egress = |spec: &Value| !as_items(&spec["egress"]).is_empty();
        // Removing `Egress` allows all outbound traffic, so it is removed only if the user is known
        // to have omitted `policyTypes`.
        if !has_egress(source.value)
            || self
                .inputs
                .provenance
                .is_omitted(source.get_field("policyTypes"))
        {
            self.derive_field(spec, source, "policyTypes", |spec| match has_egress(spec) {
                true => json!(["Ingress", "Egress"]),
                false => json!(["Ingress"]),
            });
        }
    }

    fn remove_versioned_defaults(
        &mut self,
        rendered: &mut Value,
        root: TemplateNode,
        minor_version: u32,
    ) {
        let kind = get_group_and_kind(root.value);
        for field in VERSIONED_FIELDS
            .iter()
            .filter(|field| field.kind == kind && minor_version < field.min_minor_version)
        {
            visit_field(rendered, root, field.parent_pointer, |parent, source| {
                if parent[field.name] == (field.get_default)(parent)
                    && self.is_hub_default(source, field.name)
                {
                    self.set_field(parent, field.name, Value::Null);
                }
            });
        }
    }

    /// Removes the fields of `rendered` that were defaulted from the CRD's `schema`. `key_fields`
    /// identify a list item, also in `managedFields`, so they are preserved.
    fn remove_schema_defaults(
        &mut self,
        rendered: &mut Value,
        source: TemplateNode,
        schema: &Value,
        key_fields: &[Value],
    ) {
        match rendered {
            _ if !schema.is_object() || self.inputs.provenance.is_from_file() => {}
            Value::Array(list) => {
                let mut source_items = ItemFinder::new(source);
                for (index, item) in list.iter_mut().enumerate() {
                    let source = source_items.find_item(item, index);
                    self.remove_schema_defaults(
                        item,
                        source,
                        &schema["items"],
                        as_items(&schema[LIST_MAP_KEYS]),
                    );
                }
            }
            Value::Object(fields) => fields.retain(|name, value| {
                let schema = get_field_schema(schema, name);
                let stored = source.get_field(name);
                let is_default = schema
                    .get("default")
                    .is_some_and(|default| is_defaulted_from(value, default, schema))
                    && *value == *stored.value
                    && !key_fields.iter().any(|key| key == name)
                    && !self.inputs.provenance.is_explicit(stored)
                    && !self.is_overridden(name);
                if is_default {
                    self.has_changed = true;
                } else {
                    self.remove_schema_defaults(value, stored, schema, &[]);
                }
                !is_default
            }),
            _ => {}
        }
    }
}

const CONTAINER_LISTS: [&str; 2] = ["/containers", "/initContainers"];

/// Calls `visit` with the map at `pointer` in `rendered`, if there is one, and with the
/// corresponding node of `source`.
fn visit_field(
    rendered: &mut Value,
    source: TemplateNode,
    pointer: &str,
    visit: impl FnOnce(&mut Value, TemplateNode),
) {
    if let Some(field) = rendered
        .pointer_mut(pointer)
        .filter(|field| field.is_object())
    {
        visit(field, source.get_descendant(pointer));
    }
}

/// Like [`visit_field`], for each map in the list at `pointer`.
fn visit_items(
    rendered: &mut Value,
    source: TemplateNode,
    pointer: &str,
    mut visit: impl FnMut(&mut Value, TemplateNode),
) {
    let list = rendered
        .pointer_mut(pointer)
        .and_then(Value::as_array_mut)
        .into_iter()
        .flatten();
    let mut source_items = ItemFinder::new(source.get_descendant(pointer));
    for (index, item) in list.enumerate().filter(|(_, item)| item.is_object()) {
        let source_item = source_items.find_item(item, index);
        visit(item, source_item);
    }
}

fn get_pull_policy(image: &Value) -> Value {
    let image = image.as_str().unwrap_or_default();
    let is_latest = parse_image_tag(image)
        .is_some_and(|tag| tag == "latest" || (tag.is_empty() && !image.contains('@')));
    json!(if is_latest { "Always" } else { "IfNotPresent" })
}

fn get_pod_replacement_policy(job_spec: &Value) -> Value {
    json!(if job_spec["podFailurePolicy"].is_null() {
        "TerminatingOrFailed"
    } else {
        "Failed"
    })
}
