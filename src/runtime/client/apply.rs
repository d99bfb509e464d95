//! A forced server-side apply, with a fallback for valid manifests that the server cannot apply:
//! those with duplicate list keys, and those that conflict with another manager's field.
//!
//! The fallback writes the merged object in one request, so no intermediate spec is stored. A
//! second request records that write in `managedFields` as an apply.

mod conflicts;
mod merge;
#[cfg(test)]
mod tests;

use bytes::Bytes;
use serde_json::{Value, json};

use self::conflicts::ConflictSearch;
pub(crate) use self::merge::build_create_body;
use self::merge::{ManifestMergeResult, build_patch, build_replacement_body, merge_manifest};
use super::request::JSON_MEDIA_TYPE;
use super::{ApiRequest, Client, Error, ServedResource, parse_response};
use crate::api::field_set::{
    build_applied_managed_fields, collect_owned_fields, get_fallback_manager,
};
use crate::api::object::ObjectExt;

/// Attempts of a write that conflicts with concurrent updates.
const MAX_ATTEMPTS: usize = 8;

/// Whether a write is stored.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum WriteMode {
    /// The server stores the object.
    Persist,
    /// The server only reports what it would store.
    DryRun,
}

/// The options of [`Client::apply_manifest`].
#[derive(Clone, Copy, Debug)]
pub struct ApplyOptions<'a> {
    /// The manager that owns the manifest's fields afterwards.
    pub field_manager: &'a str,
    /// Whether the write is stored.
    pub mode: WriteMode,
}

fn configure_strict_write(request: ApiRequest, field_manager: &str, mode: WriteMode) -> ApiRequest {
    configure_write(request, field_manager, mode).with_param("fieldValidation", "Strict")
}

fn configure_write(request: ApiRequest, field_manager: &str, mode: WriteMode) -> ApiRequest {
    let request = request.with_field_manager(field_manager);
    if mode == WriteMode::DryRun {
        request.with_param("dryRun", "All")
    } else {
        request
    }
}

impl Client {
    /// Applies `manifest` with force, and returns the stored object. Unknown fields are rejected.
    pub async fn apply_manifest(
        &self,
        resource: &ServedResource,
        manifest: &Value,
        options: ApplyOptions<'_>,
    ) -> Result<Value, Error> {
        let response = self.send_apply(resource, manifest, options, JSON_MEDIA_TYPE);
        parse_response(&response.await?)
    }

    /// Like [`Self::apply_manifest`], but returns the JSON. The fallback ignores `accept`.
    pub(crate) async fn send_apply(
        &self,
        resource: &ServedResource,
        manifest: &Value,
        options: ApplyOptions<'_>,
        accept: &'static str,
    ) -> Result<Bytes, Error> {
        // An apply always rejects unknown fields. Validation would only parse the body twice.
        let request = ApiRequest::apply(
            resource.build_object_path(manifest.namespace(), manifest.name()),
            serde_json::to_string(manifest).unwrap_or_default(),
        )
        .with_force()
        .with_param("fieldValidation", "Ignore")
        .with_accept(accept);
        let request = configure_write(request, options.field_manager, options.mode);
        match self.send_request(request).await {
            Err(error) => self.recover_apply(resource, manifest, options, error).await,
            response => response,
        }
    }

    /// Updates an existing object through the fallback, without trying an apply first.
    pub(crate) async fn send_merged_update(
        &self,
        resource: &ServedResource,
        manifest: &Value,
        options: ApplyOptions<'_>,
    ) -> Result<Bytes, Error> {
        let error = Error::from_invalid_field("metadata.name", "the object was deleted");
        self.recover_apply(resource, manifest, options, error).await
    }

    /// Runs only the fallback, after a forced apply of `manifest` failed with `error`. Returns the
    /// stored object as JSON, or `error` if the fallback cannot handle it.
    pub(crate) async fn recover_apply(
        &self,
        resource: &ServedResource,
        manifest: &Value,
        options: ApplyOptions<'_>,
        error: Error,
    ) -> Result<Bytes, Error> {
        if !error.has_apply_fallback() {
            return Err(error);
        }
        let path = resource.build_object_path(manifest.namespace(), manifest.name());
        let fallback_manager = get_fallback_manager(options.field_manager);
        let fallback = ApplyFallback {
            client: self,
            resource,
            manifest,
            options,
            path,
            fallback_manager,
        };
        // A retry cannot satisfy the caller's own resourceVersion precondition.
        let mut remaining_attempts = if manifest.get_metadata_field("resourceVersion").is_empty() {
            MAX_ATTEMPTS
        } else {
            1
        };
        loop {
            remaining_attempts -= 1;
            match fallback.write_object(&error).await {
                Err(conflict) if conflict.is_conflict() && remaining_attempts > 0 => {}
                result => return result,
            }
        }
    }

    /// Checks by a dry run that `manifest` could be created after deleting `live`.
    pub(crate) async fn validate_replacement(
        &self,
        resource: &ServedResource,
        manifest: &Value,
        live: &Value,
    ) -> Result<(), Error> {
        let request = ApiRequest::create(
            resource.build_collection_path(manifest.namespace()),
            &build_replacement_body(manifest, live),
        );
        match self.send_request(request.with_param("dryRun", "All")).await {
            // Validation and admission run before the server finds that the name exists.
            Err(error) if !error.is_conflict() => Err(error),
            _ => Ok(()),
        }
    }
}

struct ApplyFallback<'a> {
    client: &'a Client,
    resource: &'a ServedResource,
    manifest: &'a Value,
    options: ApplyOptions<'a>,
    path: String,
    fallback_manager: String,
}

impl ApplyFallback<'_> {
    async fn write_object(&self, apply_error: &Error) -> Result<Bytes, Error> {
        let response = match self.client.get_object(&self.path).await? {
            Some(live) => self.update_object(&live).await?,
            None if apply_error.has_duplicate_list_keys() => {
                let collection = self
                    .resource
                    .build_collection_path(self.manifest.namespace());
                let request = ApiRequest::create(collection, &build_create_body(self.manifest));
                self.client
                    .send_request(configure_strict_write(
                        request,
                        &self.fallback_manager,
                        self.options.mode,
                    ))
                    .await?
            }
            None => return Err(apply_error.clone()),
        };
        self.record_ownership(parse_response(&response)?).await
    }

    async fn update_object(&self, live: &Value) -> Result<Bytes, Error> {
        if !["", live.get_metadata_field("resourceVersion")]
            .contains(&self.manifest.get_metadata_field("resourceVersion"))
        {
            return Err(self.build_conflict_error());
        }
        let merged = merge_manifest(live, self.manifest, self.options.field_manager);
        let error = match self
            .patch_object(live, &merged.object, self.options.mode)
            .await
        {
            Err(error) if error.is_validation_failure() && !error.is_precondition_failure() => {
                error
            }
            result => return result,
        };
        if let Err(creation_error) = self
            .client
            .validate_replacement(self.resource, self.manifest, live)
            .await
            && creation_error.is_validation_failure()
        {
            return Err(error);
        }
        match self.remove_conflicts(live, merged, &error).await? {
            Some(valid_object) => {
                self.patch_object(live, &valid_object, self.options.mode)
                    .await
            }
            None => Err(error),
        }
    }

    async fn remove_conflicts(
        &self,
        live: &Value,
        merged: ManifestMergeResult,
        error: &Error,
    ) -> Result<Option<Value>, Error> {
        let mut search = ConflictSearch::new(merged, error.get_invalid_fields());
        while let Some(trial) = search.build_next_trial() {
            match self.patch_object(live, &trial, WriteMode::DryRun).await {
                Ok(_) => search.record_trial_result(Ok(())),
                Err(error) if error.is_rejection() => {
                    search.record_trial_result(Err(error.get_invalid_fields()))
                }
                Err(error) => return Err(error),
            }
        }
        Ok(search.into_valid_object())
    }

    /// A dry run has no precondition, so that a controller's status writes do not restart a search.
    async fn patch_object(
        &self,
        live: &Value,
        merged: &Value,
        mode: WriteMode,
    ) -> Result<Bytes, Error> {
        let mut operations = build_patch(live, merged);
        if mode == WriteMode::Persist {
            let version = live.get_metadata_field("resourceVersion");
            operations.push(
                json!({"op": "replace", "path": "/metadata/resourceVersion", "value": version}),
            );
        }
        self.client
            .send_request(configure_strict_write(
                ApiRequest::json_patch(&self.path, &operations.into()),
                &self.fallback_manager,
                mode,
            ))
            .await
    }

    async fn record_ownership(&self, mut stored: Value) -> Result<Bytes, Error> {
        let manager = self.options.field_manager;
        if self.options.mode == WriteMode::DryRun {
            stored["metadata"]["managedFields"] =
                build_applied_managed_fields(&stored, self.manifest, manager).into();
            return Ok(stored.to_string().into());
        }
        let written_fields = collect_owned_fields(&stored, manager);
        for _ in 0..MAX_ATTEMPTS {
            let entries = build_applied_managed_fields(&stored, self.manifest, manager);
            let version = stored.get_metadata_field("resourceVersion");
            let patch = json!({"metadata": {"resourceVersion": version, "managedFields": entries}});
            match self
                .client
                .send_request(
                    ApiRequest::merge_patch(&self.path, &patch)
                        .with_field_manager(&self.fallback_manager),
                )
                .await
            {
                Err(error) if error.is_conflict() => {
                    stored = self
                        .client
                        .request_json(ApiRequest::get(&self.path))
                        .await?
                }
                result => return result,
            }
            // Claiming a field that another writer has since changed would hide that drift.
            if collect_owned_fields(&stored, manager) != written_fields {
                break;
            }
        }
        Err(self.build_conflict_error())
    }

    fn build_conflict_error(&self) -> Error {
        let message = format!(
            "{} was modified by another writer during the apply",
            self.manifest.to_key()
        );
        Error::from_status(http::StatusCode::CONFLICT, message)
    }
}
