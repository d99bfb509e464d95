//! Server-side applies and dry runs on the hub, shared by `apply` and `diff`.

use serde_json::Value;

use crate::api::labels::FIELD_MANAGER;
use crate::api::object::ObjectExt;
use crate::cli::objects::lookup::{ObjectDetail, read_object};
use crate::runtime::client::{
    ApplyOptions, Client, Error, METADATA_ONLY, ServedResource, WriteMode,
};

/// Namespaces that exist on every API server, ordered from least to most likely to contain objects.
pub(crate) const FALLBACK_NAMESPACES: [&str; 3] = ["kube-public", "kube-node-lease", "default"];

const STORE_OPTIONS: ApplyOptions<'static> = ApplyOptions {
    field_manager: FIELD_MANAGER,
    mode: WriteMode::Persist,
};
const DRY_RUN_OPTIONS: ApplyOptions<'static> = ApplyOptions {
    mode: WriteMode::DryRun,
    ..STORE_OPTIONS
};

/// How an object is written.
#[derive(Clone, Copy, Default, PartialEq)]
pub(crate) enum WriteStrategy {
    #[default]
    Apply,
    /// Merged by the client. An apply that removes the last field of a map yields null instead of
    /// `{}`, and a free-form schema stores that.
    Merge,
}

pub(crate) async fn store_object(
    hub: &Client,
    resource: &ServedResource,
    object: &Value,
    strategy: WriteStrategy,
) -> Result<(), Error> {
    let result = match strategy {
        WriteStrategy::Apply => {
            hub.send_apply(resource, object, STORE_OPTIONS, METADATA_ONLY)
                .await
        }
        WriteStrategy::Merge => {
            hub.send_merged_update(resource, object, STORE_OPTIONS)
                .await
        }
    };
    result.map(drop)
}

/// Returns the object that the hub would store for `object`, and the strategy that stores it.
pub(crate) async fn dry_run_write(
    hub: &Client,
    resource: &ServedResource,
    object: &Value,
    detail: ObjectDetail,
) -> Result<(Value, WriteStrategy), Error> {
    let accept = match detail {
        ObjectDetail::Full => "application/json",
        ObjectDetail::MetadataOnly => METADATA_ONLY,
    };
    let response = hub
        .send_apply(resource, object, DRY_RUN_OPTIONS, accept)
        .await?;
    let stored = detail.decode_object(resource, &response)?;
    let is_update = !stored.get_metadata_field("resourceVersion").is_empty();
    if !(is_update && has_nulled_map(object, &stored)) {
        return Ok((stored, WriteStrategy::Apply));
    }
    let response = hub
        .send_merged_update(resource, object, DRY_RUN_OPTIONS)
        .await?;
    Ok((
        detail.decode_object(resource, &response)?,
        WriteStrategy::Merge,
    ))
}

/// Returns the object that the hub would store for `object`.
pub(crate) async fn dry_run_apply(
    hub: &Client,
    resource: &ServedResource,
    object: &Value,
) -> Result<Value, Error> {
    Ok(dry_run_write(hub, resource, object, ObjectDetail::Full)
        .await?
        .0)
}

/// Whether `stored` has an explicit null where `manifest` has a map.
fn has_nulled_map(manifest: &Value, stored: &Value) -> bool {
    let mut fields = manifest.as_object().into_iter().flatten();
    fields.any(|(name, field)| {
        stored.get(name).is_some_and(|stored_field| {
            (field.is_object() && stored_field.is_null()) || has_nulled_map(field, stored_field)
        })
    })
}

/// Dry-runs an `object` whose namespace does not exist yet in one of the [`FALLBACK_NAMESPACES`].
/// Returns `None` if each of them has an object with the same name.
pub(crate) async fn dry_run_in_fallback_namespace(
    hub: &Client,
    resource: &ServedResource,
    object: &Value,
    detail: ObjectDetail,
) -> Result<Option<Value>, Error> {
    for fallback_namespace in FALLBACK_NAMESPACES {
        let moved_object = replace_namespace(object.clone(), fallback_namespace);
        let result = dry_run_write(hub, resource, &moved_object, detail).await;
        let result = result.map(|(stored, _)| stored);
        // A dry-run create has no resourceVersion, which proves that the name was unused.
        let is_new = result
            .as_ref()
            .is_ok_and(|stored| stored.get_metadata_field("resourceVersion").is_empty());
        if is_new
            || read_object(
                hub,
                resource,
                &moved_object.to_key(),
                ObjectDetail::MetadataOnly,
            )
            .await?
            .is_none()
        {
            return result.map(|stored| Some(replace_namespace(stored, object.namespace())));
        }
    }
    Ok(None)
}

fn replace_namespace(mut object: Value, namespace: &str) -> Value {
    if let Some(field) = object.pointer_mut("/metadata/namespace") {
        *field = namespace.into();
    }
    object
}
