//! Assigns namespaces to objects, as `kubectl apply` would.

use std::collections::HashMap;

use serde_json::Value;

use super::{ManifestDocument, ManifestError, check_unique_keys, is_namespaced};
use crate::api;
use crate::api::object::{GroupKind, ObjectExt};

/// Sets `default_namespace` on namespaced objects that have none, and removes the namespace from
/// cluster-scoped objects.
///
/// The scope of a custom kind is read from its CRD in `documents`, or else from
/// `is_kind_namespaced`. Returns the indexes of the objects that were assigned `default_namespace`
/// although their scope is unknown.
pub(crate) fn assign_namespaces(
    documents: &mut [ManifestDocument],
    default_namespace: &str,
    is_kind_namespaced: impl Fn(&GroupKind) -> Option<bool>,
) -> Result<Vec<usize>, ManifestError> {
    let objects = documents.iter().map(|document| &document.object);
    let crd_scopes: HashMap<_, _> = objects
        .filter_map(|object| {
            Some((
                get_defined_kind(object)?,
                object["spec"]["scope"] != "Cluster",
            ))
        })
        .collect();
    let mut unknown_scope_indexes = Vec::new();
    for (index, ManifestDocument { object, .. }) in documents.iter_mut().enumerate() {
        let namespaced = is_namespaced(object.api_version(), object.kind()).or_else(|| {
            let kind = GroupKind::new(object.api_version(), object.kind());
            crd_scopes
                .get(&kind)
                .copied()
                .or_else(|| is_kind_namespaced(&kind))
        });
        let has_no_namespace = object.namespace().is_empty();
        let Some(Value::Object(metadata)) = object.get_mut("metadata") else {
            continue;
        };
        if namespaced == Some(false) {
            metadata.remove("namespace");
        } else if has_no_namespace {
            metadata.insert("namespace".into(), default_namespace.into());
            unknown_scope_indexes.extend(namespaced.is_none().then_some(index));
        }
    }
    check_unique_keys(documents)?;
    Ok(unknown_scope_indexes)
}

/// Returns the kind that `object` defines, if it is a CustomResourceDefinition.
pub(crate) fn get_defined_kind(object: &Value) -> Option<GroupKind> {
    let spec = (object.kind() == api::CRD.kind).then(|| &object["spec"])?;
    Some(GroupKind {
        group: spec["group"].as_str()?.to_owned(),
        kind: spec["names"]["kind"].as_str()?.to_owned(),
    })
}
