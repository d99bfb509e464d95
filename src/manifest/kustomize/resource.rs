//! A resource during a build, with its previous IDs. Patches and references may use any of them.

use std::collections::HashMap;
use std::fmt;

use serde_json::{Map, Value};

use crate::api::object::{ObjectExt, get_api_group};
use crate::manifest::{ManifestDocument, SourceLocation, is_namespaced};

/// The cluster-scoped kinds in kustomize's schema, which is that of Kubernetes 1.21. Kustomize
/// treats all other kinds as namespaced.
const CLUSTER_SCOPED_KINDS: &str = "APIService CertificateSigningRequest ClusterRole \
    ClusterRoleBinding CSIDriver CSINode CustomResourceDefinition IngressClass \
    MutatingWebhookConfiguration Namespace Node PersistentVolume PriorityClass RuntimeClass \
    StorageClass ValidatingWebhookConfiguration VolumeAttachment";

#[derive(Clone)]
pub(crate) struct ResourceId {
    pub(crate) api_version: String,
    pub(crate) kind: String,
    /// May be empty; see [`ResourceId::get_effective_namespace`].
    pub(crate) namespace: String,
    pub(crate) name: String,
    pub(crate) cluster_scoped: bool,
}

impl ResourceId {
    pub(crate) fn from_object(object: &Value) -> Self {
        let api_version = object.api_version();
        let kind = object.kind();
        Self {
            api_version: api_version.to_owned(),
            kind: kind.to_owned(),
            namespace: object.namespace().to_owned(),
            name: object.name().to_owned(),
            cluster_scoped: is_namespaced(api_version, kind) == Some(false)
                && CLUSTER_SCOPED_KINDS
                    .split(' ')
                    .any(|candidate| candidate == kind),
        }
    }

    pub(crate) fn get_group(&self) -> &str {
        get_api_group(&self.api_version)
    }

    pub(crate) fn get_version(&self) -> &str {
        self.api_version.rsplit('/').next().unwrap_or_default()
    }

    /// Returns the namespace that kustomize uses to compare IDs.
    pub(crate) fn get_effective_namespace(&self) -> &str {
        match self.namespace.as_str() {
            _ if self.cluster_scoped => "_non_namespaceable_",
            "" => "default",
            namespace => namespace,
        }
    }

    fn is_same_resource(&self, other: &Self) -> bool {
        (
            &self.name,
            &self.kind,
            &self.api_version,
            self.get_effective_namespace(),
        ) == (
            &other.name,
            &other.kind,
            &other.api_version,
            other.get_effective_namespace(),
        )
    }

    /// An empty `group`, `version` or `kind` matches any value.
    pub(crate) fn matches_type(&self, group: &str, version: &str, kind: &str) -> bool {
        (kind.is_empty() || kind == self.kind)
            && (group.is_empty() || group == self.get_group())
            && (version.is_empty() || version == self.get_version())
    }
}

impl fmt::Display for ResourceId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        crate::api::object::ObjectKey::new(
            &self.api_version,
            &self.kind,
            &self.namespace,
            &self.name,
        )
        .fmt(f)
    }
}

pub(crate) struct KustomizeResource {
    /// Null after a patch has deleted the resource.
    pub(crate) object: Value,
    pub(crate) location: SourceLocation,
    pub(crate) id: ResourceId,
    /// Oldest first.
    pub(crate) previous_ids: Vec<ResourceId>,
    pub(crate) prefixes: Vec<String>,
    pub(crate) suffixes: Vec<String>,
    /// Whether a content hash is appended to the name at the end of the build.
    pub(crate) needs_hash_suffix: bool,
}

impl KustomizeResource {
    pub(crate) fn new(
        ManifestDocument {
            mut object,
            location,
        }: ManifestDocument,
    ) -> Self {
        if let Some(Value::Object(annotations)) = object.pointer_mut("/metadata/annotations") {
            convert_nulls_to_strings(annotations, &location);
        }
        let id = ResourceId::from_object(&object);
        Self {
            object,
            location,
            id,
            previous_ids: Vec::new(),
            prefixes: Vec::new(),
            suffixes: Vec::new(),
            needs_hash_suffix: false,
        }
    }

    /// Iterates over the previous IDs and the current one, oldest first.
    pub(crate) fn iter_ids(&self) -> impl Iterator<Item = &ResourceId> {
        self.previous_ids.iter().chain([&self.id])
    }

    pub(crate) fn get_original_id(&self) -> &ResourceId {
        self.previous_ids.first().unwrap_or(&self.id)
    }

    /// Recomputes `id` from `object`, and appends the old value to `previous_ids`.
    pub(crate) fn refresh_id(&mut self) {
        self.previous_ids.push(std::mem::replace(
            &mut self.id,
            ResourceId::from_object(&self.object),
        ));
    }

    pub(crate) fn set_name(&mut self, name: String) {
        set_metadata_field(&mut self.object, "name", &name);
        self.refresh_id();
    }

    pub(crate) fn into_document(mut self) -> ManifestDocument {
        if let Some(Value::Object(metadata)) = self.object.get_mut("metadata")
            && metadata
                .get("annotations")
                .is_some_and(|map| map.as_object().is_none_or(Map::is_empty))
        {
            metadata.remove("annotations");
        }
        ManifestDocument {
            object: self.object,
            location: self.location,
        }
    }
}

/// Whether the null at `key` is written as `null` or `~`, rather than as an empty value.
pub(crate) fn is_explicit_null(key: &str, location: &SourceLocation) -> bool {
    [": null", "\": null", ": ~"]
        .iter()
        .any(|null| location.text().contains(&format!("{key}{null}")))
}

/// Kustomize converts some labels and annotations to a map of strings.
pub(crate) fn convert_nulls_to_strings(map: &mut Map<String, Value>, location: &SourceLocation) {
    for (key, value) in map.iter_mut().filter(|(_, value)| value.is_null()) {
        *value = if is_explicit_null(key, location) {
            "null"
        } else {
            ""
        }
        .into();
    }
}

/// Sets a string field of `metadata`, or removes it if `value` is empty.
pub(crate) fn set_metadata_field(object: &mut Value, field: &str, value: &str) {
    if let Some(Value::Object(metadata)) = object.get_mut("metadata") {
        match value {
            "" => metadata.remove(field),
            _ => metadata.insert(field.to_owned(), value.into()),
        };
    }
}

/// Maps each current or previous name to the indexes of its resources.
#[derive(Default)]
pub(crate) struct ResourceNameIndex(HashMap<String, Vec<usize>>);

impl ResourceNameIndex {
    pub(crate) fn from_resources(resources: &[KustomizeResource]) -> Self {
        let mut name_index = Self::default();
        for (index, resource) in resources.iter().enumerate() {
            for id in resource.iter_ids() {
                name_index.insert(&id.name, index);
            }
        }
        name_index
    }

    pub(crate) fn insert(&mut self, name: &str, index: usize) {
        let indexes = self.0.entry(name.to_owned()).or_default();
        if let Err(position) = indexes.binary_search(&index) {
            indexes.insert(position, index);
        }
    }

    pub(crate) fn get(&self, name: &str) -> &[usize] {
        self.0.get(name).map_or(&[], Vec::as_slice)
    }

    /// Finds the resource whose current or previous ID is `id`. Fails if there are several.
    pub(crate) fn find_resource(
        &self,
        resources: &[KustomizeResource],
        id: &ResourceId,
    ) -> Result<Option<usize>, String> {
        let has_id = |index: &&usize| {
            !resources[**index].object.is_null()
                && resources[**index]
                    .iter_ids()
                    .any(|candidate| candidate.is_same_resource(id))
        };
        let mut matches = self.get(&id.name).iter().filter(has_id).copied();
        match (matches.next(), matches.next()) {
            (Some(first), Some(second)) => {
                let first = &resources[first];
                let second = &resources[second];
                Err(format!(
                    "{id} is ambiguous: matches {} ({}) and {} ({})",
                    first.id, first.location, second.id, second.location
                ))
            }
            (first, _) => Ok(first),
        }
    }
}
