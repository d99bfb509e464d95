//! The storage format of a snapshot: each object once in full, and its variants as JSON Patches.
//!
//! Any manifest can contain a password, so the archive is stored in Secrets, in chunks. The
//! pages of a Rollout's long lists are stored in the same way.

use std::borrow::Cow;
use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::pages::ListPage;
use super::snapshot::{RenderSnapshot, RenderVariant};
use crate::api::binding::BindingDependency;
use crate::api::object::{GroupKind, ObjectExt, ObjectKey};
use crate::api::propagation::ConflictResolution;
use crate::api::secret::decode_secret_bytes;
use crate::api::{SECRET, labels};
use crate::propagation::plan::RenderedManifest;

/// Half of the maximum size of a Secret.
const CHUNK_SIZE_BYTES: usize = 512 * 1024;

/// Why the Secrets of a snapshot cannot be decoded. The messages never quote their data.
#[derive(Debug, PartialEq, thiserror::Error)]
pub enum SnapshotDecodeError {
    /// The archive ends early, as it does until every chunk has been written.
    #[error("the archive is incomplete: a Secret is missing")]
    MissingChunk,
    /// The named Secret has no valid `data.part`.
    #[error("Secret {0} has no valid data.part")]
    InvalidChunk(String),
    /// The archive has a syntax or schema error at this byte offset.
    #[error("the archive has invalid JSON or an invalid field at byte {0}")]
    InvalidJson(usize),
    /// A manifest index or a patch does not resolve.
    #[error("the archive has an invalid manifest index or patch")]
    InvalidReference,
}

impl SnapshotDecodeError {
    /// Whether decoding can succeed once more Secrets have arrived.
    pub(crate) fn is_incomplete(&self) -> bool {
        matches!(self, Self::MissingChunk)
    }
}

impl From<serde_json::Error> for SnapshotDecodeError {
    fn from(error: serde_json::Error) -> Self {
        if error.is_eof() {
            Self::MissingChunk
        } else {
            Self::InvalidJson(error.column())
        }
    }
}

/// Stored data: fields may be added, but their serialized names must not change.
#[derive(Serialize, Deserialize)]
struct SnapshotArchive {
    /// Group, kind, namespace and name.
    template: [String; 4],
    #[serde(rename = "objects")]
    manifests: Vec<ArchivedManifest>,
    variants: Vec<ArchivedVariant>,
    #[serde(rename = "unrendered")]
    unrendered_clusters: Vec<String>,
    source: Option<ArchivedBody>,
}

#[derive(Serialize, Deserialize)]
struct ArchivedVariant {
    clusters: Vec<String>,
    #[serde(rename = "objects")]
    manifest_indices: Vec<usize>,
    dependencies: Vec<BindingDependency>,
    #[serde(rename = "total")]
    total_replicas: Option<i64>,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
struct ArchivedManifest {
    body: ArchivedBody,
    fingerprint: String,
    overwrite: bool,
    retains_replicas: bool,
}

impl ArchivedManifest {
    fn get_conflict_resolution(&self) -> ConflictResolution {
        if self.overwrite {
            ConflictResolution::Overwrite
        } else {
            ConflictResolution::Abort
        }
    }
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
enum ArchivedBody {
    #[serde(rename = "whole")]
    Full(Value),
    /// A patch on the `Full` body of the manifest at this index.
    Patch(usize, json_patch::Patch),
}

impl ArchivedBody {
    fn decode_object(&self, manifests: &[ArchivedManifest]) -> Result<Value, SnapshotDecodeError> {
        match self {
            Self::Full(object) => Ok(object.clone()),
            Self::Patch(base_index, patch) => {
                let Some(Self::Full(base)) = manifests.get(*base_index).map(|base| &base.body)
                else {
                    return Err(SnapshotDecodeError::InvalidReference);
                };
                let mut object = base.clone();
                json_patch::patch_unsafe(&mut object, patch)
                    .or(Err(SnapshotDecodeError::InvalidReference))?;
                Ok(object)
            }
        }
    }
}

/// Encodes `snapshot` as Secrets, one for each chunk.
pub fn encode_snapshot(snapshot: &RenderSnapshot) -> Vec<Value> {
    let json = serde_json::to_vec(&build_archive(snapshot)).unwrap_or_default();
    encode_chunks(&snapshot.id, &snapshot.template.to_string(), &json)
}

/// Encodes `page` as Secrets, one for each chunk.
pub(crate) fn encode_page(page: &ListPage) -> Vec<Value> {
    encode_chunks(&page.id, "a list of a Rollout", &page.json)
}

fn encode_chunks(id: &str, description: &str, json: &[u8]) -> Vec<Value> {
    let build_secret = |(index, chunk): (usize, &[u8])| {
        json!({
            "apiVersion": SECRET.api_version,
            "kind": SECRET.kind,
            "metadata": {
                "name": format_chunk_name(id, index),
                "namespace": labels::SYSTEM_NAMESPACE,
                "labels": {labels::SNAPSHOT: id},
                "annotations": {labels::SNAPSHOT: description},
            },
            "type": labels::SNAPSHOT,
            "data": {"part": STANDARD.encode(chunk)},
        })
    };
    json.chunks(CHUNK_SIZE_BYTES)
        .enumerate()
        .map(build_secret)
        .collect()
}

/// The id of the snapshot or page of which `secret` stores a chunk.
pub(crate) fn get_snapshot_id(secret: &Value) -> &str {
    secret.get_label(labels::SNAPSHOT).unwrap_or_default()
}

/// Returns the id and the JSON that `secrets` store. They must be sorted by name.
fn join_chunks<'a>(
    secrets: impl IntoIterator<Item = &'a Value>,
) -> Result<(&'a str, Vec<u8>), SnapshotDecodeError> {
    let secrets: Vec<&Value> = secrets.into_iter().collect();
    let decode_chunk = |secret: &Value| {
        decode_secret_bytes(secret, "part")
            .ok_or_else(|| SnapshotDecodeError::InvalidChunk(secret.name().to_owned()))
    };
    let (last, earlier) = secrets
        .split_last()
        .ok_or(SnapshotDecodeError::MissingChunk)?;
    let id = get_snapshot_id(last);
    let last_chunk = decode_chunk(last)?;
    // This runs for each chunk that arrives, and must not parse the earlier ones every time.
    let is_truncated = last_chunk.len() == CHUNK_SIZE_BYTES && !last_chunk.ends_with(b"}");
    if is_truncated
        || secrets
            .iter()
            .enumerate()
            .any(|(index, secret)| secret.name() != format_chunk_name(id, index))
    {
        return Err(SnapshotDecodeError::MissingChunk);
    }
    let mut json = Vec::new();
    for secret in earlier {
        json.extend(decode_chunk(secret)?);
    }
    json.extend(last_chunk);
    Ok((id, json))
}

/// Decodes the Secrets of one page, which must be sorted by name.
pub(crate) fn decode_page<'a>(
    secrets: impl IntoIterator<Item = &'a Value>,
) -> Result<ListPage, SnapshotDecodeError> {
    let (id, json) = join_chunks(secrets)?;
    Ok(ListPage::from_json(id, json)?)
}

/// Decodes the Secrets of one snapshot, which must be sorted by name.
pub fn decode_snapshot<'a>(
    secrets: impl IntoIterator<Item = &'a Value>,
) -> Result<RenderSnapshot, SnapshotDecodeError> {
    let (id, json) = join_chunks(secrets)?;
    let archive: SnapshotArchive = serde_json::from_slice(&json)?;
    let mut manifests = Vec::new();
    for archived in &archive.manifests {
        let object = archived.body.decode_object(&archive.manifests)?;
        manifests.push(Arc::new(RenderedManifest {
            fingerprint: archived.fingerprint.clone(),
            retains_replicas: archived.retains_replicas,
            ..RenderedManifest::new(&object, archived.get_conflict_resolution())
        }));
    }
    let mut variants_by_cluster: BTreeMap<_, _> = archive
        .unrendered_clusters
        .into_iter()
        .map(|name| (name, None))
        .collect();
    for archived in archive.variants {
        let variant_manifests = archived
            .manifest_indices
            .iter()
            .map(|index| manifests.get(*index).cloned())
            .collect::<Option<_>>()
            .ok_or(SnapshotDecodeError::InvalidReference)?;
        let variant = Arc::new(RenderVariant::new(
            variant_manifests,
            archived.dependencies,
            archived.total_replicas,
        ));
        for name in archived.clusters {
            variants_by_cluster.insert(name, Some(variant.clone()));
        }
    }
    let source = archive
        .source
        .map(|body| body.decode_object(&archive.manifests))
        .transpose()?;
    let [group, kind, namespace, name] = archive.template;
    Ok(RenderSnapshot::from_parts(
        id.to_owned(),
        ObjectKey::from_group_kind(GroupKind { group, kind }, &namespace, &name),
        variants_by_cluster,
        source.map(|object| object.to_string().into()),
    ))
}

/// The name of the Secret that stores one chunk of a snapshot or a page.
pub(crate) fn format_chunk_name(snapshot_id: &str, chunk_index: usize) -> String {
    format!("revision-{snapshot_id}-{chunk_index:03}")
}

fn build_archive(snapshot: &RenderSnapshot) -> SnapshotArchive {
    let mut interner = ManifestInterner::default();
    let mut unrendered_clusters = Vec::new();
    let mut variants: BTreeMap<&str, ArchivedVariant> = BTreeMap::new();
    for (name, variant) in &snapshot.variants_by_cluster {
        let Some(variant) = variant else {
            unrendered_clusters.push(name.clone());
            continue;
        };
        let archived = variants
            .entry(&variant.hash)
            .or_insert_with(|| ArchivedVariant {
                clusters: Vec::new(),
                manifest_indices: variant
                    .manifests
                    .iter()
                    .map(|manifest| interner.intern_manifest(manifest))
                    .collect(),
                dependencies: variant.dependencies.clone(),
                total_replicas: variant.total_replicas,
            });
        archived.clusters.push(name.clone());
    }
    let key = &snapshot.template;
    let template = [
        &key.group_kind().group,
        key.kind(),
        key.namespace(),
        key.name(),
    ]
    .map(str::to_owned);
    let source = snapshot
        .source
        .as_ref()
        .and_then(|json| serde_json::from_str(json).ok());
    let source = source.map(|object| interner.encode_body(key, object));
    SnapshotArchive {
        template,
        manifests: interner.manifests,
        variants: variants.into_values().collect(),
        unrendered_clusters,
        source,
    }
}

/// Deduplicates the manifests of an archive.
#[derive(Default)]
struct ManifestInterner<'a> {
    manifests: Vec<ArchivedManifest>,
    /// Indices into `manifests`, by JSON, `overwrite` and `retains_replicas`.
    indices: HashMap<(Cow<'a, str>, bool, bool), usize>,
    /// The index of each object's first manifest, which is stored in full.
    base_indices: HashMap<&'a ObjectKey, usize>,
}

impl<'a> ManifestInterner<'a> {
    /// Returns the index of `manifest` in `manifests`.
    fn intern_manifest(&mut self, manifest: &'a RenderedManifest) -> usize {
        let RenderedManifest {
            overwrite,
            retains_replicas,
            ..
        } = *manifest;
        let next_index = self.manifests.len();
        let index = *self
            .indices
            .entry((manifest.json(), overwrite, retains_replicas))
            .or_insert(next_index);
        if index == next_index {
            let body = self.encode_body(&manifest.key, manifest.parse_object());
            let fingerprint = manifest.fingerprint.clone();
            self.manifests.push(ArchivedManifest {
                body,
                fingerprint,
                overwrite,
                retains_replicas,
            });
            self.base_indices.entry(&manifest.key).or_insert(index);
        }
        index
    }

    fn encode_body(&self, key: &ObjectKey, object: Value) -> ArchivedBody {
        match self
            .base_indices
            .get(key)
            .map(|base| (*base, &self.manifests[*base].body))
        {
            Some((base, ArchivedBody::Full(base_object))) => {
                ArchivedBody::Patch(base, json_patch::diff(base_object, &object))
            }
            _ => ArchivedBody::Full(object),
        }
    }
}
