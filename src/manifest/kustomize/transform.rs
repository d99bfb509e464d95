//! The transformers that set fixed fields: namespace, name, labels, annotations and replicas.

use serde_json::Value;

use super::directory::KustomizationDirectory;
use super::enumerate_field_paths;
use super::fields::{MissingFields, visit_fields};
use super::resource::{KustomizeResource, ResourceId, ResourceNameIndex, set_metadata_field};
use super::spec::{KeyValuePairs, Kustomization};
use crate::manifest::ManifestError;

pub(crate) fn transform_names(spec: &Kustomization, resources: &mut [KustomizeResource]) {
    for resource in resources {
        if !spec.namespace.is_empty() {
            set_namespace(resource, &spec.namespace);
        }
        let id = resource.get_original_id();
        if ["CustomResourceDefinition", "Namespace"].contains(&id.kind.as_str())
            || id.matches_type("apiregistration.k8s.io", "", "APIService")
        {
            continue;
        }
        if !spec.name_prefix.is_empty() {
            resource.prefixes.push(spec.name_prefix.clone());
            resource.set_name(format!("{}{}", spec.name_prefix, resource.id.name));
        }
        if !spec.name_suffix.is_empty() {
            resource.suffixes.push(spec.name_suffix.clone());
            resource.set_name(format!("{}{}", resource.id.name, spec.name_suffix));
        }
    }
}

fn set_namespace(resource: &mut KustomizeResource, namespace: &str) {
    let KustomizeResource { object, id, .. } = resource;
    if !id.cluster_scoped {
        set_metadata_field(object, "namespace", namespace);
    }
    let set_value = &mut |value: &mut Value| *value = namespace.into();
    match (id.get_group(), id.kind.as_str()) {
        ("", "Namespace") => set_metadata_field(object, "name", namespace),
        ("apiregistration.k8s.io", "APIService") => visit_fields(
            object,
            "spec/service/namespace",
            MissingFields::Create,
            set_value,
        ),
        ("apiextensions.k8s.io", "CustomResourceDefinition") => {
            visit_fields(
                object,
                "spec/conversion/webhook/clientConfig/service/namespace",
                MissingFields::Skip,
                set_value,
            );
        }
        (_, "RoleBinding" | "ClusterRoleBinding") => {
            let subjects = object
                .get_mut("subjects")
                .and_then(Value::as_array_mut)
                .into_iter()
                .flatten();
            for subject in subjects.filter(|subject| subject["name"] == "default") {
                set_value(&mut subject["namespace"]);
            }
        }
        _ => {}
    }
    resource.refresh_id();
}

pub(crate) fn transform_labels_and_annotations(
    spec: &Kustomization,
    resources: &mut [KustomizeResource],
) {
    for KustomizeResource { object, id, .. } in resources {
        for labels in &spec.labels {
            for field in labels
                .fields
                .iter()
                .filter(|field| id.matches_type(&field.group, &field.version, &field.kind))
            {
                let missing_fields = if field.create {
                    MissingFields::Create
                } else {
                    MissingFields::Skip
                };
                insert_pairs(object, &field.path, missing_fields, &labels.pairs);
            }
            let scope = match (labels.include_selectors, labels.include_templates) {
                (true, _) => LabelScope::Selectors,
                (false, true) => LabelScope::Templates,
                (false, false) => LabelScope::Metadata,
            };
            add_labels(object, id, &labels.pairs, scope);
        }
        add_labels(object, id, &spec.common_labels, LabelScope::Selectors);
        if !spec.common_annotations.is_empty() {
            for metadata in ["metadata"].iter().chain(get_template_metadata_paths(id)) {
                insert_pairs(
                    object,
                    &format!("{metadata}/annotations"),
                    MissingFields::Create,
                    &spec.common_annotations,
                );
            }
        }
    }
}

/// The fields that labels are added to. Each variant includes the previous ones.
#[derive(Clone, Copy, PartialEq, PartialOrd)]
enum LabelScope {
    Metadata,
    Templates,
    Selectors,
}

fn add_labels(object: &mut Value, id: &ResourceId, pairs: &KeyValuePairs, scope: LabelScope) {
    if pairs.is_empty() {
        return;
    }
    insert_pairs(object, "metadata/labels", MissingFields::Create, pairs);
    if scope >= LabelScope::Templates {
        for metadata in get_template_metadata_paths(id) {
            insert_pairs(
                object,
                &format!("{metadata}/labels"),
                MissingFields::Create,
                pairs,
            );
        }
        if id.matches_type("apps", "", "StatefulSet") {
            insert_pairs(
                object,
                "spec/volumeClaimTemplates[]/metadata/labels",
                MissingFields::Create,
                pairs,
            );
        }
    }
    if scope == LabelScope::Selectors {
        let (required_path, optional_paths) = get_selector_paths(id);
        if let Some(path) = required_path {
            insert_pairs(object, path, MissingFields::Create, pairs);
        }
        for path in optional_paths {
            insert_pairs(object, path, MissingFields::Skip, pairs);
        }
    }
}

fn insert_pairs(
    object: &mut Value,
    path: &str,
    missing_fields: MissingFields,
    pairs: &KeyValuePairs,
) {
    visit_fields(object, path, missing_fields, &mut |target| {
        if let Value::Object(map) = target {
            map.extend(
                pairs
                    .iter()
                    .map(|(key, value)| (key.clone(), value.as_str().into())),
            );
        }
    });
}

/// Returns the `metadata` paths of the pod and Job templates of `id`.
fn get_template_metadata_paths(id: &ResourceId) -> &'static [&'static str] {
    match (id.get_group(), id.kind.as_str()) {
        (_, "Deployment" | "ReplicaSet" | "DaemonSet" | "ReplicationController")
        | ("apps", "StatefulSet")
        | ("batch", "Job") => &["spec/template/metadata"],
        ("batch", "CronJob") => &[
            "spec/jobTemplate/metadata",
            "spec/jobTemplate/spec/template/metadata",
        ],
        _ => &[],
    }
}

/// Returns the selector path that is created if missing, and those that are only updated.
fn get_selector_paths(id: &ResourceId) -> (Option<&'static str>, &'static [&'static str]) {
    const MATCH_LABELS_PATH: &str = "spec/selector/matchLabels";
    const SCHEDULING_SELECTOR_PATHS: &[&str] = &[
        "spec/template/spec/affinity/podAffinity/preferredDuringSchedulingIgnoredDuringExecution/\
         podAffinityTerm/labelSelector/matchLabels",
        "spec/template/spec/affinity/podAffinity/requiredDuringSchedulingIgnoredDuringExecution/\
         labelSelector/matchLabels",
        "spec/template/spec/affinity/podAntiAffinity/\
         preferredDuringSchedulingIgnoredDuringExecution/podAffinityTerm/labelSelector/matchLabels",
        "spec/template/spec/affinity/podAntiAffinity/\
         requiredDuringSchedulingIgnoredDuringExecution/labelSelector/matchLabels",
        "spec/template/spec/topologySpreadConstraints/labelSelector/matchLabels",
    ];
    const NETWORK_POLICY_SELECTOR_PATHS: &[&str] = &[
        "spec/podSelector/matchLabels",
        "spec/ingress/from/podSelector/matchLabels",
        "spec/egress/to/podSelector/matchLabels",
    ];
    match (id.get_group(), id.kind.as_str()) {
        (_, "Service" | "ReplicationController") if id.get_version() == "v1" => {
            (Some("spec/selector"), &[])
        }
        ("apps", "Deployment" | "StatefulSet") => {
            (Some(MATCH_LABELS_PATH), SCHEDULING_SELECTOR_PATHS)
        }
        (_, "Deployment" | "ReplicaSet" | "DaemonSet") => (Some(MATCH_LABELS_PATH), &[]),
        ("batch", "Job") | ("policy", "PodDisruptionBudget") => (None, &[MATCH_LABELS_PATH]),
        ("batch", "CronJob") => (None, &["spec/jobTemplate/spec/selector/matchLabels"]),
        ("networking.k8s.io", "NetworkPolicy") => (None, NETWORK_POLICY_SELECTOR_PATHS),
        _ => (None, &[]),
    }
}

pub(crate) fn transform_replicas(
    directory: &KustomizationDirectory<'_>,
    resources: &mut [KustomizeResource],
) -> Result<(), ManifestError> {
    const SCALABLE_KINDS: [&str; 4] = [
        "Deployment",
        "StatefulSet",
        "ReplicaSet",
        "ReplicationController",
    ];
    if directory.spec.replicas.is_empty() {
        return Ok(());
    }
    let name_index = ResourceNameIndex::from_resources(resources);
    for (field, replicas) in enumerate_field_paths("replicas", &directory.spec.replicas) {
        let mut has_match = false;
        for &index in name_index.get(&replicas.name) {
            if SCALABLE_KINDS.contains(&resources[index].id.kind.as_str()) {
                visit_fields(
                    &mut resources[index].object,
                    "spec/replicas",
                    MissingFields::Create,
                    &mut |count| *count = replicas.count.into(),
                );
                has_match = true;
            }
        }
        if !has_match {
            return Err(directory.create_error(
                &field,
                format!(
                    "no {} is named {}",
                    SCALABLE_KINDS.join(" or "),
                    replicas.name
                ),
            ));
        }
    }
    Ok(())
}
