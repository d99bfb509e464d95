//! A compact form of `status.objects`, for readers that do not have the pages of that list.

use std::collections::{BTreeMap, BTreeSet};

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

use super::list::{TemplateList, split_name};
use crate::api::binding::ObjectRef;
use crate::api::is_default;
use crate::api::object::GroupKind;

/// Bounds the hashes of a Rollout, of which a template has one or two, to 270 kB.
const MAX_HASHED_TEMPLATE_COUNT: usize = 25_000;
/// Stands for the namespace of a qualified name, in a search of all namespaces.
pub(crate) const ANY_NAMESPACE: &str = "*";

/// The templates of one kind in a large Rollout.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub(crate) struct KindSummary {
    /// The templates' API group and version.
    api_version: String,
    /// The templates' kind.
    kind: String,
    /// The first four bytes of the SHA-256 of each name, sorted and in Base64. Absent in a Rollout
    /// of more than 25,000 templates.
    #[serde(default, skip_serializing_if = "is_default")]
    name_hashes: String,
}

impl KindSummary {
    /// Summarizes each kind in `objects`.
    pub(crate) fn from_objects(objects: &TemplateList<ObjectRef>) -> Vec<Self> {
        let mut hashes_by_kind: BTreeMap<_, BTreeSet<[u8; 4]>> = BTreeMap::new();
        for object in objects {
            let hashes = hashes_by_kind
                .entry((&object.api_version, &object.kind))
                .or_default();
            if objects.len() <= MAX_HASHED_TEMPLATE_COUNT {
                let (namespace, name) = split_name(&object.name);
                hashes.insert(hash_name(namespace, name));
                hashes.extend((!namespace.is_empty()).then(|| hash_name(ANY_NAMESPACE, name)));
            }
        }
        let build_summary =
            |((api_version, kind), hashes): ((&String, &String), BTreeSet<[u8; 4]>)| Self {
                api_version: api_version.clone(),
                kind: kind.clone(),
                name_hashes: STANDARD.encode(hashes.into_iter().flatten().collect::<Vec<u8>>()),
            };
        hashes_by_kind.into_iter().map(build_summary).collect()
    }

    pub(crate) fn to_group_kind(&self) -> GroupKind {
        GroupKind::new(&self.api_version, &self.kind)
    }

    /// Whether a template is listed as `name`, or as `name` qualified by `namespace`. `None` if the
    /// summary has no hashes.
    pub(crate) fn contains_name(&self, namespace: &str, name: &str) -> Option<bool> {
        let bytes = STANDARD
            .decode(&self.name_hashes)
            .ok()
            .filter(|bytes| !bytes.is_empty())?;
        let (hashes, _) = bytes.as_chunks::<4>();
        Some(
            ["", namespace]
                .into_iter()
                .any(|namespace| hashes.binary_search(&hash_name(namespace, name)).is_ok()),
        )
    }
}

/// Stored data: the hashed text must not change.
fn hash_name(namespace: &str, name: &str) -> [u8; 4] {
    let digest = Sha256::digest(format!("{namespace}/{name}"));
    std::array::from_fn(|index| digest[index])
}
