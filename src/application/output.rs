//! The objects that one render produces.

use std::collections::{BTreeSet, HashMap, VecDeque};

use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::generated::GeneratedField;
use super::references::ApiTests;
use crate::api::object::{GroupKind, ObjectExt, as_items};
use crate::api::secret::merge_string_data;
use crate::manifest::{get_defined_kind, is_namespaced};

/// The result of a [`RenderRequest`](super::RenderRequest).
#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(crate) struct RenderOutput {
    /// Empty for a bundle of manifests, as are the versions.
    pub(crate) chart_name: String,
    pub(crate) chart_version: String,
    pub(crate) app_version: String,
    /// CRDs, other objects and hooks, in helm's order. A generated field holds a sample, which must
    /// not be applied.
    pub(crate) objects: Vec<Value>,
    /// The APIs of the chart's `crds/` directories that its templates can test.
    pub(crate) added_api_versions: Vec<String>,
    /// The output is valid for every member on which these tests have the same results.
    #[serde(skip)]
    pub(crate) api_tests: ApiTests,
    /// The hooks that have a separate object for upgrades.
    pub(crate) split_hooks: Vec<String>,
    /// Sorted by object index.
    pub(crate) generated_fields: Vec<GeneratedField>,
    /// Identifies each generated certificate by its names, its lifetime and its issuer.
    pub(crate) certificate_ids: BTreeSet<String>,
}

/// Sets `namespace` on namespaced objects that have none, removes it from cluster-scoped ones, and
/// merges the `stringData` of Secrets. A custom kind is namespaced unless its CRD in `objects` or
/// `other_objects` has another scope.
pub(crate) fn normalize_objects(objects: &mut [Value], other_objects: &[Value], namespace: &str) {
    let crd_scopes: HashMap<_, _> = objects
        .iter()
        .chain(other_objects)
        .filter_map(|crd| Some((get_defined_kind(crd)?, crd["spec"]["scope"] != "Cluster")))
        .collect();
    for object in objects {
        merge_string_data(object);
        let kind = GroupKind::new(object.api_version(), object.kind());
        let is_kind_namespaced = is_namespaced(object.api_version(), object.kind())
            .or_else(|| crd_scopes.get(&kind).copied());
        let has_namespace = !object.namespace().is_empty();
        let Some(Value::Object(metadata)) = object.get_mut("metadata") else {
            continue;
        };
        if is_kind_namespaced == Some(false) {
            metadata.remove("namespace");
        } else if !has_namespace {
            metadata.insert("namespace".into(), namespace.into());
        }
    }
}

/// Lists each `GROUP/VERSION` and `GROUP/VERSION/KIND` that `crd` serves.
pub(crate) fn list_crd_api_versions(crd: &Value) -> Vec<String> {
    let Some(GroupKind { group, kind }) = get_defined_kind(crd) else {
        return Vec::new();
    };
    as_items(&crd["spec"]["versions"])
        .iter()
        .filter(|version| version["served"] == true)
        .filter_map(|version| version["name"].as_str())
        .flat_map(|name| [format!("{group}/{name}"), format!("{group}/{name}/{kind}")])
        .collect()
}

/// Returns the counterpart in `others` of each of `objects`: the one with the same key, or else the
/// next unpaired one of the same kind, whose name is then generated.
pub(super) fn pair_objects<'a>(objects: &[Value], others: &'a [Value]) -> Vec<Option<&'a Value>> {
    let mut indices_by_key: HashMap<_, VecDeque<usize>> = HashMap::new();
    for (index, other) in others.iter().enumerate() {
        indices_by_key
            .entry(other.to_key())
            .or_default()
            .push_back(index);
    }
    let mut unpaired: Vec<_> = others.iter().map(Some).collect();
    let mut counterparts: Vec<_> = objects
        .iter()
        .map(|object| unpaired[indices_by_key.get_mut(&object.to_key())?.pop_front()?].take())
        .collect();
    let mut unpaired_by_kind: HashMap<_, VecDeque<&Value>> = HashMap::new();
    for other in unpaired.into_iter().flatten() {
        unpaired_by_kind
            .entry(other.kind())
            .or_default()
            .push_back(other);
    }
    for (object, counterpart) in objects.iter().zip(&mut counterparts) {
        if counterpart.is_none() {
            *counterpart = unpaired_by_kind
                .get_mut(object.kind())
                .and_then(VecDeque::pop_front);
        }
    }
    counterparts
}
