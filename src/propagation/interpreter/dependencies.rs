//! The dependencies of built-in kinds: ConfigMaps, Secrets, PVCs and ServiceAccounts.

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::get_group_and_kind;
use crate::api::is_default;
use crate::api::object::{ObjectExt, as_items};
use crate::api::selector::LabelSelector;

const CONFIG_MAP: &str = "ConfigMap";
const SECRET: &str = "Secret";
const PERSISTENT_VOLUME_CLAIM: &str = "PersistentVolumeClaim";
const SERVICE_ACCOUNT: &str = "ServiceAccount";

/// A reference to a dependency by name, or to several by label selector.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct DependentObjectRef {
    /// The dependency's `apiVersion`.
    pub(crate) api_version: String,
    /// The dependency's `kind`.
    pub(crate) kind: String,
    /// Empty for a cluster-scoped kind. A hook can return any namespace, so the caller must
    /// validate it.
    #[serde(default, skip_serializing_if = "is_default")]
    pub(crate) namespace: String,
    /// Empty when `label_selector` is set.
    #[serde(default, skip_serializing_if = "is_default")]
    pub(crate) name: String,
    /// `None` when `name` is set.
    #[serde(default, skip_serializing_if = "is_default")]
    pub(crate) label_selector: Option<LabelSelector>,
}

/// A sorted set of `(kind, name)` references in the core API group.
#[derive(Default)]
struct CoreReferenceSet<'a>(BTreeSet<(&'static str, &'a str)>);

impl<'a> CoreReferenceSet<'a> {
    fn insert(&mut self, kind: &'static str, name: &'a Value) {
        match (kind, name.as_str()) {
            // Kubernetes creates these two objects in every namespace.
            (_, None | Some(""))
            | (SERVICE_ACCOUNT, Some("default"))
            | (CONFIG_MAP, Some("kube-root-ca.crt")) => {}
            (_, Some(name)) => _ = self.0.insert((kind, name)),
        }
    }

    fn collect_from_pod_spec(&mut self, spec: &'a Value) {
        self.insert(
            SERVICE_ACCOUNT,
            spec.get("serviceAccountName")
                .unwrap_or(&spec["serviceAccount"]),
        );
        for secret in as_items(&spec["imagePullSecrets"]) {
            self.insert(SECRET, &secret["name"]);
        }
        for container in ["containers", "initContainers", "ephemeralContainers"]
            .iter()
            .flat_map(|list| as_items(&spec[list]))
        {
            for source in as_items(&container["envFrom"]) {
                self.insert(CONFIG_MAP, &source["configMapRef"]["name"]);
                self.insert(SECRET, &source["secretRef"]["name"]);
            }
            for variable in as_items(&container["env"]) {
                self.insert(
                    CONFIG_MAP,
                    &variable["valueFrom"]["configMapKeyRef"]["name"],
                );
                self.insert(SECRET, &variable["valueFrom"]["secretKeyRef"]["name"]);
            }
        }
        for volume in as_items(&spec["volumes"]) {
            self.insert(CONFIG_MAP, &volume["configMap"]["name"]);
            self.insert(
                PERSISTENT_VOLUME_CLAIM,
                &volume["persistentVolumeClaim"]["claimName"],
            );
            for source in as_items(&volume["projected"]["sources"]) {
                self.insert(CONFIG_MAP, &source["configMap"]["name"]);
                self.insert(SECRET, &source["secret"]["name"]);
            }
            for source in volume
                .as_object()
                .into_iter()
                .flat_map(|sources| sources.values())
            {
                self.insert(SECRET, &source["secretName"]);
                self.insert(SECRET, &source["secretRef"]["name"]);
                self.insert(SECRET, &source["nodePublishSecretRef"]["name"]);
            }
        }
    }

    fn into_dependencies(self, namespace: &str) -> Vec<DependentObjectRef> {
        let build_reference = |(kind, name): (&str, &str)| DependentObjectRef {
            api_version: "v1".to_owned(),
            kind: kind.to_owned(),
            namespace: namespace.to_owned(),
            name: name.to_owned(),
            label_selector: None,
        };
        self.0.into_iter().map(build_reference).collect()
    }
}

/// The objects in `namespace` that the pod spec `spec` references.
pub(super) fn list_pod_dependencies(spec: &Value, namespace: &str) -> Vec<DependentObjectRef> {
    let mut references = CoreReferenceSet::default();
    references.collect_from_pod_spec(spec);
    references.into_dependencies(namespace)
}

/// The fields in which a kind references other objects.
#[derive(Clone, Copy)]
enum ReferenceLayout {
    Pod,
    PodTemplate,
    CronJob,
    StatefulSet,
    Ingress,
}

impl ReferenceLayout {
    fn from_kind(group_and_kind: (&str, &str)) -> Option<Self> {
        Some(match group_and_kind {
            ("", "Pod") => Self::Pod,
            ("apps", "Deployment" | "ReplicaSet" | "DaemonSet")
            | ("batch", "Job")
            | ("", "ReplicationController") => Self::PodTemplate,
            ("batch", "CronJob") => Self::CronJob,
            ("apps", "StatefulSet") => Self::StatefulSet,
            ("networking.k8s.io", "Ingress") => Self::Ingress,
            _ => return None,
        })
    }
}

/// Whether [`list_dependencies`] can return any for an object of this kind.
pub(super) fn has_references(group: &str, kind: &str) -> bool {
    ReferenceLayout::from_kind((group, kind)).is_some()
        || super::operators::has_operator_references(group, kind)
}

/// The objects that `object` references, sorted by kind and name.
pub(super) fn list_dependencies(object: &Value) -> Vec<DependentObjectRef> {
    let spec = &object["spec"];
    let mut references = CoreReferenceSet::default();
    match ReferenceLayout::from_kind(get_group_and_kind(object)) {
        Some(ReferenceLayout::Pod) => references.collect_from_pod_spec(spec),
        Some(ReferenceLayout::PodTemplate) => {
            references.collect_from_pod_spec(&spec["template"]["spec"])
        }
        Some(ReferenceLayout::CronJob) => {
            references.collect_from_pod_spec(&spec["jobTemplate"]["spec"]["template"]["spec"])
        }
        Some(ReferenceLayout::StatefulSet) => {
            references.collect_from_pod_spec(&spec["template"]["spec"]);
            for pvc_template in as_items(&spec["volumeClaimTemplates"]) {
                references
                    .0
                    .remove(&(PERSISTENT_VOLUME_CLAIM, pvc_template.name()));
            }
        }
        Some(ReferenceLayout::Ingress) => {
            for tls in as_items(&spec["tls"]) {
                references.insert(SECRET, &tls["secretName"]);
            }
        }
        None if has_references(get_group_and_kind(object).0, object.kind()) => {
            return super::operators::list_operator_dependencies(object);
        }
        None => {}
    }
    references.into_dependencies(object.namespace())
}
