//! Bundles: a packaged chart or a list of manifests, stored on the hub as chunks in Secrets.

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use serde_json::{Value, json};
use sha2::{Digest, Sha256};

use super::archive::{self, ArchiveFiles, MAX_ARCHIVE_BYTES};
use crate::api::SECRET;
use crate::api::object::{ObjectExt, ObjectKey};
use crate::api::secret::decode_secret_bytes;

/// The type of a chunk's Secret, and the label whose value is the bundle's id.
pub(crate) const BUNDLE_LABEL: &str = "pennant.dev/bundle";
const CHUNK_COUNT_ANNOTATION: &str = "pennant.dev/chunk-count";
const CHUNK_KEY: &str = "chunk";
/// Keeps a request below the API server's limits after base64 encoding.
const CHUNK_BYTES: usize = 700 << 10;
/// The only file in a bundle of manifests. Every file of a chart is in a directory.
const MANIFESTS_FILE: &str = "manifests.json";

/// Computes the value of `spec.source.bundle.digest`.
pub(crate) fn compute_bundle_digest(archive: &[u8]) -> String {
    format!("sha256:{}", hex::encode(Sha256::digest(archive)))
}

/// The prefix of `digest` that is in the names and labels of the bundle's Secrets.
pub(crate) fn get_bundle_id(digest: &str) -> &str {
    let digits = digest.trim_start_matches("sha256:");
    digits.get(..32).unwrap_or(digits)
}

/// Builds the key of the Secret with chunk `index` of the bundle `digest`.
pub(crate) fn build_chunk_key(namespace: &str, digest: &str, index: usize) -> ObjectKey {
    let name = format!("pennant-bundle-{}-{index}", get_bundle_id(digest));
    SECRET.build_key(namespace, &name)
}

/// Packs `objects` into the archive of a bundle.
pub(crate) fn pack_manifests(objects: Vec<Value>) -> Result<Vec<u8>, String> {
    let json = json!({"apiVersion": "v1", "kind": "List", "items": objects}).to_string();
    archive::pack_files(&ArchiveFiles::from([(MANIFESTS_FILE.into(), json.into())]))
}

/// The List in a bundle of manifests. `None` for a chart.
pub(crate) fn get_manifests(files: &ArchiveFiles) -> Option<&[u8]> {
    files.get(MANIFESTS_FILE).map(Vec::as_slice)
}

/// Builds the Secrets that store `archive` in `namespace`.
pub(crate) fn build_chunk_secrets(namespace: &str, archive: &[u8]) -> Vec<Value> {
    let digest = compute_bundle_digest(archive);
    let chunk_count = archive.len().div_ceil(CHUNK_BYTES);
    let build_secret = |(index, chunk)| {
        json!({
            "apiVersion": SECRET.api_version,
            "kind": SECRET.kind,
            "metadata": {
                "name": build_chunk_key(namespace, &digest, index).name(),
                "namespace": namespace,
                "labels": {BUNDLE_LABEL: get_bundle_id(&digest)},
                "annotations": {CHUNK_COUNT_ANNOTATION: chunk_count.to_string()},
            },
            "type": BUNDLE_LABEL,
            "data": {CHUNK_KEY: BASE64_STANDARD.encode::<&[u8]>(chunk)},
        })
    };
    archive
        .chunks(CHUNK_BYTES)
        .enumerate()
        .map(build_secret)
        .collect()
}

/// Joins the chunks of one bundle, which the caller reads in order.
pub(crate) struct BundleAssembler<'a> {
    namespace: &'a str,
    digest: &'a str,
    next_index: usize,
    chunk_count: usize,
    archive: Vec<u8>,
}

impl<'a> BundleAssembler<'a> {
    pub(crate) fn new(namespace: &'a str, digest: &'a str) -> Self {
        Self {
            namespace,
            digest,
            next_index: 0,
            chunk_count: 1,
            archive: Vec::new(),
        }
    }

    /// The key of the Secret to read next. `None` after the last chunk.
    pub(crate) fn get_next_key(&self) -> Option<ObjectKey> {
        (self.next_index < self.chunk_count)
            .then(|| build_chunk_key(self.namespace, self.digest, self.next_index))
    }

    /// Adds the Secret that [`Self::get_next_key`] named, which is `None` if it does not exist.
    pub(crate) fn add_chunk(&mut self, secret: Option<&Value>) -> Result<(), String> {
        let key = build_chunk_key(self.namespace, self.digest, self.next_index);
        let secret = secret.ok_or_else(|| {
            format!("{key} of the bundle does not exist; upload it with `pennant app apply`")
        })?;
        let chunk_count = secret
            .get_annotation(CHUNK_COUNT_ANNOTATION)
            .and_then(|count| count.parse().ok())
            .filter(|count| *count <= MAX_ARCHIVE_BYTES.div_ceil(CHUNK_BYTES));
        let (chunk_count, chunk) = chunk_count
            .zip(decode_secret_bytes(secret, CHUNK_KEY))
            .ok_or_else(|| format!("{key} is not a valid bundle chunk"))?;
        self.chunk_count = chunk_count;
        self.next_index += 1;
        self.archive.extend(chunk);
        Ok(())
    }

    /// Returns the archive, after verifying its digest.
    pub(crate) fn into_archive(self) -> Result<Vec<u8>, String> {
        if compute_bundle_digest(&self.archive) != self.digest {
            return Err(format!(
                "the stored bundle does not match the digest {}; upload it again",
                self.digest
            ));
        }
        Ok(self.archive)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn assemble_bundle(digest: &str, secrets: &[Value]) -> Result<Vec<u8>, String> {
        let mut assembler = BundleAssembler::new("shop", digest);
        while let Some(key) = assembler.get_next_key() {
            assembler.add_chunk(secrets.iter().find(|secret| secret.to_key() == key))?;
        }
        assembler.into_archive()
    }

    #[test]
    fn bundle_round_trips_and_detects_missing_or_modified_chunks() {
        let archive: Vec<u8> = (0..CHUNK_BYTES * 2 + 1).map(|index| index as u8).collect();
        let digest = compute_bundle_digest(&archive);
        let mut secrets = build_chunk_secrets("shop", &archive);
        assert_eq!(secrets.len(), 3);
        assert!(assemble_bundle(&digest, &secrets).unwrap() == archive);
        let error = assemble_bundle(&digest, &secrets[..2]).unwrap_err();
        assert!(error.contains("-2 of the bundle does not exist"), "{error}");
        secrets[2]["data"][CHUNK_KEY] = json!("eA==");
        let error = assemble_bundle(&digest, &secrets).unwrap_err();
        assert!(error.contains("does not match the digest"), "{error}");
    }
}
