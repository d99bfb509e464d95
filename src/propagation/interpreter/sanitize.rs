//! Removes the fields of a rendered manifest that are specific to the object on the hub.

use foldhash::HashMap;
use serde_json::{Map, Value};

use super::ownership::{is_server_assigned, iter_field_sets, iter_user_field_sets};
use super::provenance::TemplateNode;
use super::{FieldProvenance, get_group_and_kind, get_pod_spec_path};
use crate::api::labels::{APPLY_SET_PART_OF, LAST_APPLIED};
use crate::api::object::ObjectExt;

const SERVER_METADATA_FIELDS: [&str; 10] = [
    "uid",
    "resourceVersion",
    "generation",
    "creationTimestamp",
    "deletionTimestamp",
    "deletionGracePeriodSeconds",
    "managedFields",
    "selfLink",
    "ownerReferences",
    "finalizers",
];
const JOB_UID_LABELS: [&str; 2] = ["controller-uid", "batch.kubernetes.io/controller-uid"];
const JOB_NAME_LABELS: [&str; 2] = ["job-name", "batch.kubernetes.io/job-name"];
const BOUND_BY_CONTROLLER: &str = "pv.kubernetes.io/bound-by-controller";

/// The fields of one map that controllers on each member manage.
pub(super) struct MemberManagedFields {
    /// The JSON Pointer of the map.
    parent: &'static str,
    names: &'static [&'static str],
    removal: FieldRemovalPolicy,
}

#[derive(PartialEq)]
enum FieldRemovalPolicy {
    /// The controller would overwrite any value.
    Always,
    /// The controller accepts a cluster-specific value, which an override can set.
    UnlessOverridden,
}

impl MemberManagedFields {
    /// The parent pointer and the name of each field.
    pub(super) fn iter_paths(&self) -> impl Iterator<Item = (&'static str, &'static str)> {
        self.names.iter().map(|name| (self.parent, *name))
    }
}

pub(super) fn get_member_managed_fields(object: &Value) -> &'static [MemberManagedFields] {
    use FieldRemovalPolicy::{Always, UnlessOverridden};
    const ANNOTATIONS: &str = "/metadata/annotations";
    match get_group_and_kind(object) {
        ("apps", "Deployment") => &[MemberManagedFields {
            parent: ANNOTATIONS,
            names: &[
                "deployment.kubernetes.io/revision",
                "deployment.kubernetes.io/revision-history",
            ],
            removal: Always,
        }],
        ("apps", "DaemonSet") => &[MemberManagedFields {
            parent: ANNOTATIONS,
            names: &["deprecated.daemonset.template.generation"],
            removal: Always,
        }],
        ("", "Secret") if object["type"] == "kubernetes.io/service-account-token" => &[
            MemberManagedFields {
                parent: "/data",
                names: &["token", "ca.crt", "namespace"],
                removal: UnlessOverridden,
            },
            MemberManagedFields {
                parent: ANNOTATIONS,
                names: &["kubernetes.io/service-account.uid"],
                removal: UnlessOverridden,
            },
        ],
        ("", "PersistentVolumeClaim") => &[MemberManagedFields {
            parent: ANNOTATIONS,
            names: &[
                BOUND_BY_CONTROLLER,
                "pv.kubernetes.io/bind-completed",
                "volume.kubernetes.io/selected-node",
                "volume.kubernetes.io/storage-provisioner",
                "volume.beta.kubernetes.io/storage-provisioner",
            ],
            removal: UnlessOverridden,
        }],
        ("", "PersistentVolume") => &[MemberManagedFields {
            parent: "/spec/claimRef",
            names: &["uid", "resourceVersion"],
            removal: UnlessOverridden,
        }],
        ("rbac.authorization.k8s.io", "ClusterRole") if object["aggregationRule"].is_object() => {
            &[MemberManagedFields {
                parent: "",
                names: &["rules"],
                removal: Always,
            }]
        }
        _ => &[],
    }
}

/// The dotted paths, such as `data.token`, of the fields that the user set in `template` and that
/// [`sanitize_manifest`] removes because members manage them.
pub(crate) fn list_stripped_fields(template: &Value, provenance: &FieldProvenance) -> Vec<String> {
    let is_stripped = |(parent, name): &(&str, &str)| {
        let node = TemplateNode::new(template)
            .get_descendant(parent)
            .get_field(name);
        let is_empty = node.value.is_null() || node.value.as_array().is_some_and(Vec::is_empty);
        // The API server attributes a DaemonSet's annotation to the field manager that created it.
        !is_empty
            && provenance.is_explicit(node)
            && (provenance.is_from_file() || !template.is_group_kind("apps", "DaemonSet"))
    };
    let paths = get_member_managed_fields(template)
        .iter()
        .flat_map(MemberManagedFields::iter_paths)
        .filter(is_stripped);
    paths
        .map(|(parent, name)| {
            parent
                .split('/')
                .skip(1)
                .chain([name])
                .collect::<Vec<_>>()
                .join(".")
        })
        .collect()
}

/// Removes from `rendered` the values that the hub assigned to its source, `template`.
pub fn sanitize_manifest(rendered: &mut Value, template: &Value) {
    strip_server_fields(rendered);
    remove_annotations(rendered, &[LAST_APPLIED]);
    remove_shadowed_env_vars(rendered);
    remove_entries(rendered, "/metadata", "labels", &[APPLY_SET_PART_OF]);
    remove_member_managed_fields(rendered, template);
    match get_group_and_kind(template) {
        ("batch", "Job") => sanitize_job(rendered, template),
        ("", "Service") => super::service::sanitize_service(rendered, template),
        ("", "ServiceAccount") => sanitize_service_account(rendered, template),
        ("", "PersistentVolumeClaim") => sanitize_pvc(rendered, template),
        _ => {}
    }
}

fn remove_member_managed_fields(rendered: &mut Value, template: &Value) {
    for MemberManagedFields {
        parent,
        names,
        removal,
    } in get_member_managed_fields(rendered)
    {
        let is_removed = |name: &&str| {
            let [rendered_value, template_value] =
                [&*rendered, template].map(|object| object.pointer(parent)?.get(name));
            *removal == FieldRemovalPolicy::Always || rendered_value == template_value
        };
        let names: Vec<&str> = names.iter().copied().filter(is_removed).collect();
        match parent.rsplit_once('/') {
            Some((grandparent, field)) => remove_entries(rendered, grandparent, field, &names),
            None => remove_keys(rendered, parent, &names),
        }
    }
}

/// Removes `status` and the server-managed metadata from `object`.
pub fn strip_server_fields(object: &mut Value) {
    remove_keys(object, "", &["status"]);
    if let Some(metadata) = object.get_mut("metadata") {
        remove_keys(metadata, "", &SERVER_METADATA_FIELDS);
    }
}

fn get_map_mut<'a>(object: &'a mut Value, pointer: &str) -> Option<&'a mut Map<String, Value>> {
    object.pointer_mut(pointer)?.as_object_mut()
}

fn remove_keys(object: &mut Value, pointer: &str, keys: &[&str]) {
    if let Some(map) = get_map_mut(object, pointer) {
        for key in keys {
            map.remove(*key);
        }
    }
}

/// Removes `keys` from the map `field` of `parent`, and the map itself if that empties it.
fn remove_entries(object: &mut Value, parent: &str, field: &str, keys: &[&str]) {
    let Some(parent) = get_map_mut(object, parent) else {
        return;
    };
    let Some(map) = parent.get_mut(field).and_then(Value::as_object_mut) else {
        return;
    };
    if keys.iter().filter_map(|key| map.remove(*key)).count() > 0 && map.is_empty() {
        parent.remove(field);
    }
}

fn remove_annotations(object: &mut Value, keys: &[&str]) {
    remove_entries(object, "/metadata", "annotations", keys);
}

/// Removes each `spec.<field>` that the hub assigned and that no override changed.
fn remove_server_assigned_fields(rendered: &mut Value, template: &Value, fields: &[&str]) {
    for field in fields {
        if rendered["spec"][field] == template["spec"][field] && is_server_assigned(template, field)
        {
            remove_keys(rendered, "/spec", &[field]);
        }
    }
}

/// Removes the environment variables that a later one of the same name shadows: the API server
/// stores duplicates, but server-side apply rejects them. A variable that is referenced before its
/// redefinition is preserved.
fn remove_shadowed_env_vars(rendered: &mut Value) {
    let Some(pod) = get_pod_spec_path(rendered).and_then(|path| get_map_mut(rendered, path)) else {
        return;
    };
    let lists = pod
        .iter_mut()
        .filter(|(field, _)| ["containers", "initContainers"].contains(&field.as_str()));
    let containers = lists.filter_map(|(_, list)| list.as_array_mut()).flatten();
    for variables in containers.filter_map(|container| container.get_mut("env")?.as_array_mut()) {
        let mut shadowed_indices = list_shadowed_indices(variables);
        let mut indices = 0..;
        variables.retain(|_| {
            let index = indices.next();
            shadowed_indices
                .pop_if(|next| Some(*next) == index)
                .is_none()
        });
    }
}

/// The indices of the removable `variables`, in descending order.
fn list_shadowed_indices(variables: &[Value]) -> Vec<usize> {
    let mut shadowed_indices = Vec::new();
    // For each later definition: whether it, or a variable before it, references its name.
    let mut is_referenced_by_name: HashMap<&str, bool> = HashMap::default();
    for (index, variable) in variables.iter().enumerate().rev() {
        let name = variable["name"].as_str().unwrap_or_default();
        if is_referenced_by_name.insert(name, false) == Some(false) {
            shadowed_indices.push(index);
            continue;
        }
        let value = variable["value"].as_str().unwrap_or_default();
        let referenced_names = value
            .split_inclusive(')')
            .filter_map(|text| Some(text.strip_suffix(')')?.rsplit_once("$(")?.1));
        for name in referenced_names {
            if let Some(is_referenced) = is_referenced_by_name.get_mut(name) {
                *is_referenced = true;
            }
        }
    }
    shadowed_indices
}

fn sanitize_job(rendered: &mut Value, template: &Value) {
    // If the member's TTL controller deleted the Job, the hub would recreate and rerun it.
    remove_keys(rendered, "/spec", &["ttlSecondsAfterFinished"]);
    if rendered["spec"]["manualSelector"] == true {
        return;
    }
    let generated_labels = [JOB_UID_LABELS, JOB_NAME_LABELS].concat();
    remove_entries(
        rendered,
        "/spec/template/metadata",
        "labels",
        &generated_labels,
    );
    remove_entries(rendered, "/spec/selector", "matchLabels", &JOB_UID_LABELS);
    if rendered["spec"]["selector"]
        .as_object()
        .is_some_and(Map::is_empty)
    {
        remove_keys(rendered, "/spec", &["selector"]);
    }
    // The API server copies the pod labels to a Job that has no labels.
    if JOB_UID_LABELS
        .iter()
        .any(|key| template.get_label(key) == Some(template.get_metadata_field("uid")))
    {
        remove_entries(rendered, "/metadata", "labels", &generated_labels);
    }
}

/// Removes the token Secret that a controller adds to a ServiceAccount before Kubernetes 1.24.
fn sanitize_service_account(rendered: &mut Value, template: &Value) {
    let is_generated = |secret: &Value| {
        let key = format!(r#"k:{{"name":{}}}"#, secret["name"]);
        let is_owner = |fields: &Value| !fields["f:secrets"][&key].is_null();
        iter_field_sets(template).any(is_owner) && !iter_user_field_sets(template).any(is_owner)
    };
    let Some(secrets) = rendered.get_mut("secrets").and_then(Value::as_array_mut) else {
        return;
    };
    secrets.retain(|secret| !is_generated(secret));
    if secrets.is_empty() {
        remove_keys(rendered, "", &["secrets"]);
    }
}

fn sanitize_pvc(rendered: &mut Value, template: &Value) {
    let is_bound_on_hub = template.get_annotation(BOUND_BY_CONTROLLER).is_some();
    if is_bound_on_hub && rendered["spec"]["volumeName"] == template["spec"]["volumeName"] {
        remove_keys(rendered, "/spec", &["volumeName"]);
    }
    remove_server_assigned_fields(rendered, template, &["storageClassName"]);
}
