//! Updates the fields that refer to renamed resources.

use std::collections::{HashMap, HashSet};

use serde_json::Value;

use super::fields::{MissingFields, visit_fields};
use super::resource::{KustomizeResource, ResourceId, ResourceNameIndex};
use crate::manifest::ManifestError;

/// The referenced kind, and the path of the field that contains its name.
type NameReference = (&'static str, &'static str);

const POD_CONFIG_REFERENCES: &[NameReference] = &[
    ("ConfigMap", "volumes/configMap/name"),
    ("ConfigMap", "volumes/projected/sources/configMap/name"),
    ("ConfigMap", "containers/env/valueFrom/configMapKeyRef/name"),
    ("ConfigMap", "containers/envFrom/configMapRef/name"),
    (
        "ConfigMap",
        "initContainers/env/valueFrom/configMapKeyRef/name",
    ),
    ("ConfigMap", "initContainers/envFrom/configMapRef/name"),
    ("Secret", "volumes/secret/secretName"),
    ("Secret", "volumes/projected/sources/secret/name"),
    ("Secret", "containers/env/valueFrom/secretKeyRef/name"),
    ("Secret", "containers/envFrom/secretRef/name"),
    ("Secret", "initContainers/env/valueFrom/secretKeyRef/name"),
    ("Secret", "initContainers/envFrom/secretRef/name"),
    ("Secret", "imagePullSecrets/name"),
];
const POD_OTHER_REFERENCES: &[NameReference] = &[
    ("ServiceAccount", "serviceAccountName"),
    (
        "PersistentVolumeClaim",
        "volumes/persistentVolumeClaim/claimName",
    ),
    ("PriorityClass", "priorityClassName"),
];

/// Returns the path of the pod spec of `id`, and the references in it that kustomize updates.
fn get_pod_spec_references(
    id: &ResourceId,
) -> Option<(&'static str, &'static [&'static [NameReference]])> {
    Some(match id.kind.as_str() {
        "Pod" => ("spec", &[POD_CONFIG_REFERENCES, POD_OTHER_REFERENCES]),
        "Deployment" | "DaemonSet" | "StatefulSet" | "Job" => (
            "spec/template/spec",
            &[POD_CONFIG_REFERENCES, POD_OTHER_REFERENCES],
        ),
        "CronJob" => (
            "spec/jobTemplate/spec/template/spec",
            &[POD_CONFIG_REFERENCES, POD_OTHER_REFERENCES],
        ),
        "ReplicaSet" => ("spec/template/spec", &[POD_CONFIG_REFERENCES]),
        "ReplicationController" => ("spec/template/spec", &[POD_OTHER_REFERENCES]),
        "PodTemplate" => ("template/spec", &[POD_CONFIG_REFERENCES]),
        _ => return None,
    })
}

fn get_top_level_references(id: &ResourceId) -> &'static [NameReference] {
    const SCALE_TARGET_PATH: &str = "spec/scaleTargetRef/name";
    const RESOURCE_NAMES_PATH: &str = "rules/resourceNames";
    match (id.get_group(), id.kind.as_str()) {
        (_, "HorizontalPodAutoscaler") => &[
            ("Deployment", SCALE_TARGET_PATH),
            ("StatefulSet", SCALE_TARGET_PATH),
            ("ReplicaSet", SCALE_TARGET_PATH),
            ("ReplicationController", SCALE_TARGET_PATH),
        ],
        (_, "Ingress") => &[
            (
                "ConfigMap",
                r"metadata/annotations/nginx.ingress.kubernetes.io\/fastcgi-params-configmap",
            ),
            (
                "Secret",
                r"metadata/annotations/ingress.kubernetes.io\/auth-secret",
            ),
            (
                "Secret",
                r"metadata/annotations/nginx.ingress.kubernetes.io\/auth-secret",
            ),
            (
                "Secret",
                r"metadata/annotations/nginx.ingress.kubernetes.io\/auth-tls-secret",
            ),
            ("Secret", "spec/tls/secretName"),
            ("Service", "spec/backend/serviceName"),
            ("Service", "spec/defaultBackend/service/name"),
            ("Service", "spec/rules/http/paths/backend/serviceName"),
            ("Service", "spec/rules/http/paths/backend/service/name"),
        ],
        ("apps", "StatefulSet") => &[
            ("Service", "spec/serviceName"),
            (
                "StorageClass",
                "spec/volumeClaimTemplates/spec/storageClassName",
            ),
        ],
        (_, "Role") => &[
            ("ConfigMap", RESOURCE_NAMES_PATH),
            ("Secret", RESOURCE_NAMES_PATH),
        ],
        (_, "ClusterRole") => &[
            ("ConfigMap", RESOURCE_NAMES_PATH),
            ("Secret", RESOURCE_NAMES_PATH),
            ("PersistentVolume", RESOURCE_NAMES_PATH),
        ],
        (RBAC_GROUP, "RoleBinding" | "ClusterRoleBinding") => &[
            ("Role", ROLE_REF_NAME_PATH),
            ("ClusterRole", ROLE_REF_NAME_PATH),
            ("ServiceAccount", "subjects"),
        ],
        (_, "ServiceAccount") => &[("Secret", "imagePullSecrets/name")],
        (_, "Node") => &[("ConfigMap", "spec/configSource/configMap")],
        (_, "StorageClass") => &[
            ("Secret", "parameters/secretName"),
            ("Secret", "parameters/adminSecretName"),
            ("Secret", "parameters/userSecretName"),
            ("Secret", "parameters/secretRef"),
        ],
        (_, "PersistentVolume") => &[
            ("Secret", "spec/azureFile/secretName"),
            ("StorageClass", "spec/storageClassName"),
        ],
        (_, "PersistentVolumeClaim") => &[
            ("PersistentVolume", "spec/volumeName"),
            ("StorageClass", "spec/storageClassName"),
        ],
        ("serving.knative.dev", "Service") => &[(
            "Secret",
            "spec/template/spec/containers/env/valueFrom/secretKeyRef/name",
        )],
        ("apiregistration.k8s.io", "APIService") => &[("Service", "spec/service/name")],
        (ADMISSION_GROUP, "ValidatingWebhookConfiguration" | "MutatingWebhookConfiguration") => {
            &[("Service", "webhooks/clientConfig/service")]
        }
        (ADMISSION_GROUP, "ValidatingAdmissionPolicyBinding") => {
            &[("ValidatingAdmissionPolicy", "spec/policyName")]
        }
        _ => &[],
    }
}

const RBAC_GROUP: &str = "rbac.authorization.k8s.io";
const ADMISSION_GROUP: &str = "admissionregistration.k8s.io";
const ROLE_REF_NAME_PATH: &str = "roleRef/name";

/// Whether `id` has the built-in type `kind`, rather than a custom kind of the same name.
fn is_referred_kind(id: &ResourceId, kind: &str) -> bool {
    match kind {
        "Role" | "ClusterRole" => id.matches_type(RBAC_GROUP, "", kind),
        "Deployment" | "StatefulSet" | "ReplicaSet" | "ValidatingAdmissionPolicy" => {
            id.kind == kind
        }
        _ => id.matches_type("", "v1", kind),
    }
}

pub(crate) fn update_name_references(
    resources: &mut [KustomizeResource],
) -> Result<(), ManifestError> {
    let mut objects: Vec<_> = resources
        .iter_mut()
        .map(|resource| resource.object.take())
        .collect();
    let mut final_namespaces: HashMap<&str, HashSet<&str>> = HashMap::new();
    for resource in resources.iter() {
        final_namespaces
            .entry(resource.get_original_id().get_effective_namespace())
            .or_default()
            .insert(resource.id.get_effective_namespace());
    }
    let index = ReferenceIndex {
        resources,
        name_index: ResourceNameIndex::from_resources(resources),
        final_namespaces,
    };
    for (resource, object) in resources.iter().zip(&mut objects) {
        ReferenceResolver::new(&index, resource, object).update_references(object)?;
    }
    for (resource, object) in resources.iter_mut().zip(objects) {
        resource.object = object;
    }
    Ok(())
}

struct ReferenceIndex<'a> {
    resources: &'a [KustomizeResource],
    name_index: ResourceNameIndex,
    /// Maps each original namespace to the final namespaces of its resources.
    final_namespaces: HashMap<&'a str, HashSet<&'a str>>,
}

struct ReferenceResolver<'a> {
    index: &'a ReferenceIndex<'a>,
    resource: &'a KustomizeResource,
    /// The namespaces of a RoleBinding's ServiceAccount subjects.
    subject_namespaces: Vec<String>,
    error: Option<ManifestError>,
}

impl<'a> ReferenceResolver<'a> {
    fn new(index: &'a ReferenceIndex<'a>, resource: &'a KustomizeResource, object: &Value) -> Self {
        let subjects = object["subjects"]
            .as_array()
            .filter(|_| resource.id.kind == "RoleBinding")
            .into_iter()
            .flatten();
        let accounts = subjects.filter(|subject| subject["kind"] == "ServiceAccount");
        let subject_namespaces = accounts
            .filter_map(|subject| subject["namespace"].as_str().map(str::to_owned))
            .collect();
        Self {
            index,
            resource,
            subject_namespaces,
            error: None,
        }
    }

    fn update_references(mut self, object: &mut Value) -> Result<(), ManifestError> {
        let id = self.resource.get_original_id();
        if let Some((pod, references)) = get_pod_spec_references(id) {
            visit_fields(object, pod, MissingFields::Skip, &mut |pod| {
                for (kind, path) in references.iter().copied().flatten() {
                    visit_fields(pod, path, MissingFields::Skip, &mut |field| {
                        self.update_reference(field, kind)
                    });
                }
            });
        }
        for &(kind, path) in get_top_level_references(id) {
            if path != ROLE_REF_NAME_PATH
                || object["roleRef"]["kind"]
                    .as_str()
                    .is_none_or(|role_kind| role_kind == kind)
            {
                visit_fields(object, path, MissingFields::Skip, &mut |field| {
                    self.update_reference(field, kind)
                });
            }
        }
        self.error.map_or(Ok(()), Err)
    }

    /// `field` is a name, a map with `name` and optionally `namespace`, or a list of either.
    fn update_reference(&mut self, field: &mut Value, kind: &str) {
        match field {
            Value::Array(items) => {
                for item in items {
                    self.update_reference(item, kind);
                }
            }
            Value::String(name) => {
                if let Some(referenced_id) =
                    self.find_referenced_resource(kind, name, None, |a, b| a.name == b.name)
                {
                    name.clone_from(&referenced_id.name);
                }
            }
            Value::Object(_) => {
                let name = field["name"].as_str().unwrap_or_default();
                let namespace = field["namespace"].as_str();
                if let Some(referenced_id) =
                    self.find_referenced_resource(kind, name, namespace, |a, b| {
                        (&a.name, &a.namespace) == (&b.name, &b.namespace)
                    })
                {
                    field["name"] = referenced_id.name.as_str().into();
                    if !referenced_id.namespace.is_empty() {
                        field["namespace"] = referenced_id.namespace.as_str().into();
                    }
                }
            }
            _ => {}
        }
    }

    fn can_reference_namespace(&self, target_namespace: &str) -> bool {
        let id = &self.resource.id;
        id.cluster_scoped
            || target_namespace == id.get_effective_namespace()
            || self
                .subject_namespaces
                .iter()
                .any(|namespace| namespace == target_namespace)
    }

    /// Finds the resource that was previously called `name`. Among several, prefers the one with
    /// the referrer's name prefixes and suffixes.
    fn find_referenced_resource(
        &mut self,
        kind: &str,
        name: &str,
        namespace: Option<&str>,
        is_equivalent: fn(&ResourceId, &ResourceId) -> bool,
    ) -> Option<&'a ResourceId> {
        let ReferenceIndex {
            resources,
            name_index,
            final_namespaces,
        } = self.index;
        let referrer = self.resource;
        let uses_original_namespace = namespace
            .and_then(|namespace| final_namespaces.get(namespace))
            .is_some_and(|namespaces| {
                namespaces
                    .iter()
                    .any(|scope| self.can_reference_namespace(scope))
            });
        let mut candidates: Vec<_> = name_index
            .get(name)
            .iter()
            .map(|&index| &resources[index])
            .collect();
        candidates.retain(|candidate| {
            let KustomizeResource {
                id, previous_ids, ..
            } = candidate;
            let is_visible = match id.kind.as_str() {
                "ServiceAccount" => self.can_reference_namespace(id.get_effective_namespace()),
                _ => {
                    id.cluster_scoped
                        || referrer.id.cluster_scoped
                        || id.get_effective_namespace() == referrer.id.get_effective_namespace()
                }
            };
            is_visible
                && previous_ids.iter().any(|id| id.name == name)
                && previous_ids.iter().any(|id| is_referred_kind(id, kind))
                && namespace.is_none_or(|expected_namespace| {
                    expected_namespace
                        == if uses_original_namespace {
                            candidate.get_original_id()
                        } else {
                            id
                        }
                        .get_effective_namespace()
                })
        });
        for affix_match in [AffixMatch::AllowEmpty, AffixMatch::Strict] {
            if candidates.len() > 1 {
                candidates.retain(|candidate| {
                    has_common_suffix(&candidate.prefixes, &referrer.prefixes, affix_match)
                        && has_common_suffix(&candidate.suffixes, &referrer.suffixes, affix_match)
                });
            }
        }
        let first = &candidates.first()?.id;
        if let Some(other) = candidates
            .iter()
            .find(|other| !is_equivalent(first, &other.id))
        {
            let message = format!(
                "{} has an ambiguous reference to {name}: matches {first} and {}",
                referrer.id, other.id
            );
            self.error = Some(referrer.location.create_error(message));
        }
        Some(first)
    }
}

/// Whether an empty list of name prefixes or suffixes matches a non-empty one.
#[derive(Clone, Copy, PartialEq)]
enum AffixMatch {
    AllowEmpty,
    Strict,
}

fn has_common_suffix(left: &[String], right: &[String], affix_match: AffixMatch) -> bool {
    if left.is_empty() != right.is_empty() {
        affix_match == AffixMatch::AllowEmpty
    } else {
        left.ends_with(right) || right.ends_with(left)
    }
}
