//! Stores the cluster lists of a large binding as bit masks.
//!
//! Each rendered object and dependency can have its own list of clusters. In a large fleet these
//! lists would together exceed etcd's request limit.

use std::borrow::Cow;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use serde::{Deserialize, Deserializer};

use super::BindingSpec;

/// Up to this size the lists are stored as names, which is what release 0.1.0 reads.
const MAX_UNPACKED_BYTES: usize = 256 * 1024;
/// No cluster name contains a colon.
const MASK_PREFIX: &str = "mask:";

impl BindingSpec {
    /// The spec to store. Decoding a binding reverses the packing.
    pub(crate) fn pack_cluster_lists(&self) -> Cow<'_, Self> {
        let rendered_lists = self.rendered_objects.iter().map(|object| &object.clusters);
        let dependency_lists = self.dependencies.iter().map(|entry| &entry.clusters);
        let names = rendered_lists.chain(dependency_lists).flatten();
        if names.map(|name| name.len() + 3).sum::<usize>() <= MAX_UNPACKED_BYTES {
            return Cow::Borrowed(self);
        }
        let known_clusters = self.list_known_clusters();
        let mut packed = self.clone();
        for list in packed.iter_cluster_lists_mut() {
            if let Some(mask) = encode_mask(list, &known_clusters) {
                *list = vec![mask];
            }
        }
        Cow::Owned(packed)
    }

    pub(super) fn deserialize_packed<'de, D: Deserializer<'de>>(
        deserializer: D,
    ) -> Result<Self, D::Error> {
        let mut spec = Self::deserialize(deserializer)?;
        if spec
            .iter_cluster_lists_mut()
            .all(|list| get_mask(list).is_none())
        {
            return Ok(spec);
        }
        let known_clusters = spec.list_known_clusters();
        for list in spec.iter_cluster_lists_mut() {
            if let Some(mask) = get_mask(list) {
                *list = decode_mask(mask, &known_clusters).ok_or_else(|| {
                    serde::de::Error::custom("a cluster mask does not match the binding's clusters")
                })?;
            }
        }
        Ok(spec)
    }

    /// The clusters that the bits of a mask stand for, sorted.
    fn list_known_clusters(&self) -> Vec<String> {
        let removal_clusters = self
            .pending_removals
            .iter()
            .flat_map(|removal| &removal.clusters)
            .map(String::as_str);
        let mut names: Vec<_> = (self.iter_selected_clusters().chain(removal_clusters))
            .map(str::to_owned)
            .collect();
        names.sort();
        names.dedup();
        names
    }

    fn iter_cluster_lists_mut(&mut self) -> impl Iterator<Item = &mut Vec<String>> {
        let rendered_lists = (self.rendered_objects.iter_mut()).map(|object| &mut object.clusters);
        rendered_lists.chain(
            self.dependencies
                .iter_mut()
                .map(|entry| &mut entry.clusters),
        )
    }
}

fn get_mask(list: &[String]) -> Option<&str> {
    list.first()?.strip_prefix(MASK_PREFIX)
}

/// `None` if `names` is no longer than its mask, or has a name outside `known_clusters`.
fn encode_mask(names: &[String], known_clusters: &[String]) -> Option<String> {
    let mut bytes = vec![0_u8; known_clusters.len().div_ceil(8)];
    for name in names {
        let index = known_clusters.binary_search(name).ok()?;
        bytes[index / 8] |= 1 << (index % 8);
    }
    let mask = format!("{MASK_PREFIX}{}", STANDARD.encode(bytes));
    (mask.len() < names.iter().map(String::len).sum()).then_some(mask)
}

/// `None` for a mask that selects nothing, since an empty list means all clusters.
fn decode_mask(mask: &str, known_clusters: &[String]) -> Option<Vec<String>> {
    let bytes = STANDARD.decode(mask).ok()?;
    if bytes.len() != known_clusters.len().div_ceil(8) {
        return None;
    }
    let names: Vec<_> = (known_clusters.iter().enumerate())
        .filter(|(index, _)| bytes[index / 8] & (1 << (index % 8)) != 0)
        .map(|(_, name)| name.clone())
        .collect();
    (!names.is_empty()).then_some(names)
}
