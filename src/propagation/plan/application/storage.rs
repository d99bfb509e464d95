//! The Secrets in which the hub stores render outputs, each member's generated values and the
//! deletion hooks. Their names and content are stored data.

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use serde_json::{Value, json};

use super::deletion_hooks::{DeletionHooks, iter_deleting_clusters};
use crate::api::SECRET;
use crate::api::binding::BindingSpec;
use crate::api::labels::SYSTEM_NAMESPACE;
use crate::api::object::{ObjectKey, compute_digest};
use crate::api::secret::{decode_secret_bytes, decode_secret_text};
use crate::application::archive::{compress, decompress};
use crate::application::references::ApiTests;
use crate::application::{MemberValues, RenderOutput};

/// Label and type of each Secret. The value is [`compute_application_id`].
pub(crate) const APPLICATION_LABEL: &str = "pennant.dev/application";
const NAME_PREFIX: &str = "application-";
/// Half of the maximum size of a Secret.
const CHUNK_SIZE_BYTES: usize = 512 << 10;
const MAX_JSON_BYTES: usize = 64 << 20;
const MAX_CHUNK_COUNT: usize = MAX_JSON_BYTES / CHUNK_SIZE_BYTES;

/// Identifies `application` by name, so that a backup tool's new UID loses no generated value.
pub(crate) fn compute_application_id(application: &ObjectKey) -> String {
    compute_digest(format!(
        "{}/{}",
        application.namespace(),
        application.name()
    ))
}

/// Whether `key` can name one of these Secrets.
pub(super) fn is_storage_key(key: &ObjectKey) -> bool {
    SECRET.matches_key(key)
        && key.namespace() == SYSTEM_NAMESPACE
        && key.name().starts_with(NAME_PREFIX)
}

/// The prefix of the names of all render outputs of `application`.
pub(super) fn format_output_prefix(application: &ObjectKey) -> String {
    format!(
        "{NAME_PREFIX}{}-render-",
        compute_application_id(application)
    )
}

/// The key of the Secret with the generated values of `cluster`.
pub(super) fn build_values_key(application: &ObjectKey, cluster: &str) -> ObjectKey {
    let id = compute_application_id(application);
    SECRET.build_key(
        SYSTEM_NAMESPACE,
        &format!("{NAME_PREFIX}{id}-values-{cluster}"),
    )
}

/// The key of a chunk of the output whose first chunk is `output_key`.
fn build_chunk_key(output_key: &ObjectKey, index: usize) -> ObjectKey {
    match index {
        0 => output_key.clone(),
        _ => SECRET.build_key(SYSTEM_NAMESPACE, &format!("{}.{index}", output_key.name())),
    }
}

/// The name of the first chunk of the output that the Secret `name` belongs to.
pub(super) fn get_output_name(name: &str) -> &str {
    name.split('.').next().unwrap_or(name)
}

fn build_secret(application: &ObjectKey, key: &ObjectKey, data: Value) -> Value {
    json!({
        "apiVersion": SECRET.api_version,
        "kind": SECRET.kind,
        "metadata": {
            "name": key.name(),
            "namespace": key.namespace(),
            "labels": {APPLICATION_LABEL: compute_application_id(application)},
            "annotations": {APPLICATION_LABEL: application.to_string()},
        },
        "type": APPLICATION_LABEL,
        "data": data,
    })
}

/// Encodes `output` as Secrets, in the order in which to write them. The last one is `output_key`,
/// so a reader that has it has all others.
pub(crate) fn encode_output(
    application: &ObjectKey,
    output_key: &ObjectKey,
    output: &RenderOutput,
) -> Result<Vec<Value>, String> {
    let json = serde_json::to_vec(output).unwrap_or_default();
    if json.len() > MAX_JSON_BYTES {
        return Err(format!(
            "the rendered objects exceed {} MiB",
            MAX_JSON_BYTES >> 20
        ));
    }
    let archive = compress(&json);
    let chunks = archive.chunks(CHUNK_SIZE_BYTES);
    let count = BASE64_STANDARD.encode(chunks.len().to_string());
    let api_tests = BASE64_STANDARD.encode(json!(output.api_tests).to_string());
    let encode_chunk = |(index, chunk): (usize, &[u8])| {
        let data =
            json!({"chunk": BASE64_STANDARD.encode(chunk), "count": count, "apiTests": api_tests});
        build_secret(application, &build_chunk_key(output_key, index), data)
    };
    Ok(chunks.enumerate().rev().map(encode_chunk).collect())
}

/// `None` if a chunk is missing or corrupt. The output is then rendered again.
pub(super) fn decode_output(
    output_key: &ObjectKey,
    get_secret: &dyn Fn(&ObjectKey) -> Option<Value>,
) -> Option<RenderOutput> {
    let count: usize = decode_secret_text(&get_secret(output_key)?, "count")?
        .parse()
        .ok()?;
    let mut archive = Vec::new();
    for index in 0..count.min(MAX_CHUNK_COUNT) {
        let secret = get_secret(&build_chunk_key(output_key, index))?;
        archive.extend(decode_secret_bytes(&secret, "chunk")?);
    }
    serde_json::from_slice(&decompress(&archive, MAX_JSON_BYTES).ok()?).ok()
}

/// The API tests of the output that `secret` belongs to.
pub(super) fn decode_api_tests(secret: &Value) -> ApiTests {
    serde_json::from_slice(&decode_secret_bytes(secret, "apiTests")?).ok()?
}

/// The key of the Secret with the deletion hooks of `application`.
pub(crate) fn build_hooks_key(application: &ObjectKey) -> ObjectKey {
    let id = compute_application_id(application);
    SECRET.build_key(SYSTEM_NAMESPACE, &format!("{NAME_PREFIX}{id}-hooks"))
}

/// Whether a removal that `binding` has yet to complete can need the deletion hooks.
pub(crate) fn is_needed_by_removal(binding: &BindingSpec) -> bool {
    iter_deleting_clusters(binding).next().is_some()
}

/// Encodes the deletion `hooks` of `application` as a Secret.
pub(crate) fn encode_deletion_hooks(application: &ObjectKey, hooks: &DeletionHooks) -> Value {
    let json = serde_json::to_vec(&hooks.to_stored_groups()).unwrap_or_default();
    let data = json!({"hooks": BASE64_STANDARD.encode(compress(&json))});
    build_secret(application, &build_hooks_key(application), data)
}

/// `None` if `secret` is corrupt.
pub(super) fn decode_deletion_hooks(secret: &Value) -> Option<DeletionHooks> {
    let json = decompress(&decode_secret_bytes(secret, "hooks")?, MAX_JSON_BYTES).ok()?;
    Some(DeletionHooks::from_stored_groups(
        serde_json::from_slice(&json).ok()?,
    ))
}

/// Encodes the generated `values` of one member as the Secret `key`.
pub(crate) fn encode_values(
    application: &ObjectKey,
    key: &ObjectKey,
    values: &MemberValues,
) -> Value {
    let json = serde_json::to_vec(values).unwrap_or_default();
    build_secret(
        application,
        key,
        json!({"values": BASE64_STANDARD.encode(json)}),
    )
}

/// `None` if `secret` is corrupt.
pub(super) fn decode_values(secret: &Value) -> Option<MemberValues> {
    serde_json::from_slice(&decode_secret_bytes(secret, "values")?).ok()
}
