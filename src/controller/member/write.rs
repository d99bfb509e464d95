//! Sends the requests of one [`SyncAction`].

use std::sync::Arc;

use bytes::Bytes;
use http::StatusCode;
use serde::Deserialize;
use serde::de::{DeserializeOwned, IgnoredAny};
use serde_json::{Value, json};

use super::MemberContext;
use super::apply_body::{CREATE_ONLY_VERSION, Precondition};
use super::database_creation::prepare_database_object_creation;
use crate::api::binding::SyncState;
use crate::api::condition::MAX_MESSAGE_BYTES;
use crate::api::field_set::has_fallback_entry;
use crate::api::object::{ObjectExt, ObjectKey, escape_control_chars, truncate_text};
use crate::api::{self, KnownResource, labels};
use crate::propagation::interpreter::InterpreterRegistry;
use crate::propagation::sync::{
    self, DryRunResult, HashedManifest, InspectContext, InspectResult, LiveObject,
    ObjectSyncStatus, ObjectUid, RecreationAction, RecreationPolicy, RejectedUpdate, SyncAction,
    SyncHistory, Work,
};
use crate::runtime::client::{
    ApiRequest, ApplyOptions, Client, Error, ListQuery, METADATA_ONLY, ServedResource, WriteMode,
    build_create_body, ignore_not_found,
};

const AUTOSCALER: KnownResource = KnownResource {
    api_version: "autoscaling/v2",
    kind: "HorizontalPodAutoscaler",
    plural: "horizontalpodautoscalers",
    namespaced: true,
};
/// Retries when the object changes between a read and the write that is based on it.
const MAX_CONFLICT_RETRIES: usize = 4;
const APPLY_OPTIONS: ApplyOptions<'static> = ApplyOptions {
    field_manager: labels::FIELD_MANAGER,
    mode: WriteMode::Persist,
};

pub(crate) struct SyncRequest {
    pub(crate) client: Client,
    pub(crate) context: Arc<MemberContext>,
    pub(crate) resource: Arc<ServedResource>,
    pub(crate) key: ObjectKey,
    pub(crate) work: Arc<Work>,
    pub(crate) manifest: Option<Arc<HashedManifest>>,
    pub(crate) history: SyncHistory,
}

pub(crate) enum SyncOutcome {
    /// The manifest was applied. `drift` describes what was corrected.
    Applied {
        live: LiveObject,
        drift: Option<String>,
    },
    /// A read showed that the object already matches the manifest.
    InSync(LiveObject),
    /// The object exists with this hub's label, although it was not cached.
    Found(LiveObject),
    /// The object was not written.
    Skipped(ObjectSyncStatus),
    /// The server accepted a deletion or release. The watch will deliver the result.
    Removed,
    /// The object does not exist, or lacks this hub's label.
    Absent,
}

pub(crate) enum SyncResponse {
    /// The body of a successful apply. Its watch event has the same metadata, so it is usually
    /// never decoded.
    Undecoded(Bytes),
    Decoded(SyncOutcome),
}

impl SyncRequest {
    pub(crate) async fn execute_action(&self, action: SyncAction) -> Result<SyncResponse, Error> {
        let result = self.dispatch_action(action).await;
        if self.work.is_sensitive_object(&self.key) {
            result.map_err(Error::redact_message)
        } else {
            result
        }
    }

    /// The rare paths are boxed, so that they do not enlarge the future of every request in flight.
    async fn dispatch_action(&self, action: SyncAction) -> Result<SyncResponse, Error> {
        let outcome = match (action, &self.manifest) {
            (SyncAction::Delete(uid), _) => Box::pin(self.delete_object(&uid)).await,
            (SyncAction::Release(uid), _) => {
                Box::pin(self.send_removal(self.build_release_request(&uid))).await
            }
            (
                action @ (SyncAction::Create | SyncAction::Update(_) | SyncAction::Inspect),
                Some(manifest),
            ) => {
                if let Some(response) = self.apply_without_force(manifest, &action).await? {
                    return Ok(SyncResponse::Undecoded(response));
                }
                Box::pin(self.inspect_object_with_retries(manifest)).await
            }
            _ => Box::pin(self.find_owned_object()).await,
        };
        outcome.map(SyncResponse::Decoded)
    }

    async fn find_owned_object(&self) -> Result<SyncOutcome, Error> {
        #[derive(Deserialize)]
        struct LabelledObject {
            metadata: LabelledMetadata,
        }
        #[derive(Deserialize)]
        struct LabelledMetadata {
            labels: Option<Value>,
        }
        let interpreters = self.get_builtin_status_rules();
        let mut request = ApiRequest::get(self.build_path());
        if interpreters.is_none() {
            request = request.with_accept(METADATA_ONLY);
        }
        let Some(response) = ignore_not_found(self.client.send_request(request).await)? else {
            return Ok(SyncOutcome::Absent);
        };
        let LabelledObject { metadata } = parse_member_object(&response)?;
        if metadata.labels.unwrap_or_default()[labels::HUB] != self.context.hub_id {
            return Ok(SyncOutcome::Absent);
        }
        self.decode_response(&response, interpreters.as_deref())
            .map(SyncOutcome::Found)
    }

    fn build_path(&self) -> String {
        self.resource
            .build_object_path(self.key.namespace(), self.key.name())
    }

    fn get_interpreters(&self) -> Arc<InterpreterRegistry> {
        self.context.interpreters.borrow().clone()
    }

    /// `None` if the kind has no status, or has a status hook, which runs only for watch events.
    fn get_builtin_status_rules(&self) -> Option<Arc<InterpreterRegistry>> {
        let ServedResource {
            api_version, kind, ..
        } = &*self.resource;
        Some(self.get_interpreters()).filter(|interpreters| {
            interpreters.has_status(api_version, kind)
                && !interpreters.has_status_hook(api_version, kind)
        })
    }

    fn build_body(&self, manifest: &HashedManifest) -> Value {
        manifest.add_ownership_metadata(
            manifest.rendered.parse_object(),
            &self.context.hub_id,
            &self.work,
        )
    }

    async fn build_creation_body(&self, manifest: &HashedManifest) -> Result<Value, Error> {
        let mut body = self.build_body(manifest);
        prepare_database_object_creation(&self.client, &mut body).await?;
        body["metadata"]["resourceVersion"] = CREATE_ONLY_VERSION.into();
        Ok(body)
    }

    fn build_apply_request(&self, body: &Value) -> ApiRequest {
        let json = serde_json::to_string(body).unwrap_or_default();
        add_apply_params(ApiRequest::apply(self.build_path(), json))
    }

    /// Tries a creation or update as an unforced apply. Returns `None` if the object must be
    /// inspected: it already exists, or another manager owns one of its fields.
    async fn apply_without_force(
        &self,
        manifest: &HashedManifest,
        action: &SyncAction,
    ) -> Result<Option<Bytes>, Error> {
        let precondition = match action {
            SyncAction::Create => Precondition::Absent,
            SyncAction::Update(uid) => Precondition::Uid(uid),
            _ => return Ok(None),
        };
        let body = (self.context.apply_bodies)
            .get_or_build_body(&self.work, manifest, || self.build_body(manifest));
        let request = if body.is_database_object && *action == SyncAction::Create {
            self.build_apply_request(&Box::pin(self.build_creation_body(manifest)).await?)
        } else {
            let chunks = body.into_chunks(precondition);
            add_apply_params(ApiRequest::apply_chunks(self.build_path(), chunks))
        };
        match self.client.send_request(request).await {
            Err(error) if self.needs_inspection(manifest, action, &error) => Ok(None),
            result => result.map(Some),
        }
    }

    /// Whether a write based on the live object can succeed after `action` failed with `error`.
    fn needs_inspection(
        &self,
        manifest: &HashedManifest,
        action: &SyncAction,
        error: &Error,
    ) -> bool {
        // With a limited access scope, the hub may use a Namespace that it cannot create.
        let is_forbidden_namespace = api::NAMESPACE.matches_key(&self.key) && error.is_forbidden();
        let is_recoverable_update = matches!(action, SyncAction::Update(_))
            && (error.has_apply_fallback() || (error.is_rejection() && manifest.rendered.recreate));
        error.is_precondition_failure()
            || error.has_duplicate_list_keys()
            || is_forbidden_namespace
            || is_recoverable_update
    }

    async fn inspect_object_with_retries(
        &self,
        manifest: &Arc<HashedManifest>,
    ) -> Result<SyncOutcome, Error> {
        for _ in 0..MAX_CONFLICT_RETRIES {
            match self.inspect_and_apply_object(manifest).await {
                Err(error) if error.is_precondition_failure() => {}
                result => return result,
            }
        }
        self.inspect_and_apply_object(manifest).await
    }

    async fn inspect_and_apply_object(
        &self,
        manifest: &Arc<HashedManifest>,
    ) -> Result<SyncOutcome, Error> {
        let Some((object, live)) = self.get_live_object().await? else {
            let body = self.build_creation_body(manifest).await?;
            let response = self.apply_object_with_force(body).await?;
            return Ok(SyncOutcome::Applied {
                live: self.decode_response(&response, None)?,
                drift: self.history.uid.is_some().then(|| "deleted".into()),
            });
        };
        let autoscalers =
            if self.resource.namespaced && sync::needs_autoscalers(manifest, &object, &live) {
                self.list_autoscalers().await?
            } else {
                Vec::new()
            };
        let interpreters = self.get_interpreters();
        let context = InspectContext {
            hub_id: &self.context.hub_id,
            work: &self.work,
            history: &self.history,
            object: &object,
            live: &live,
            autoscalers: &autoscalers,
            interpreters: &interpreters,
        };
        let result = if interpreters.has_retain_hook(&self.resource.api_version, self.key.kind()) {
            let inspect = self.build_inspection(manifest, &context);
            self.context.hook_runner.run_hooks(&self.key, inspect).await
        } else {
            sync::inspect_object(manifest, &context)
        };
        match result {
            InspectResult::Skip(status) => Ok(SyncOutcome::Skipped(status)),
            InspectResult::InSync => Ok(SyncOutcome::InSync(live)),
            InspectResult::Replace => self.delete_object(&live.uid).await,
            InspectResult::Immutable { field, message } => {
                let error = Error::from_invalid_field(field, format!("{field}: {message}"));
                self.handle_rejected_update(manifest, &object, &live, error)
                    .await
            }
            InspectResult::Apply {
                body,
                is_adoption,
                drift,
            } => match self.apply_object_with_force(body).await {
                Ok(response) => {
                    if is_adoption || has_fallback_entry(&object, labels::FIELD_MANAGER) {
                        self.acquire_exclusive_ownership(parse_member_object(&response)?)
                            .await?;
                    }
                    let live = self.decode_response(&response, None)?;
                    Ok(SyncOutcome::Applied { live, drift })
                }
                Err(error) if error.is_rejection() && !is_adoption => {
                    self.handle_rejected_update(manifest, &object, &live, error)
                        .await
                }
                Err(error) => Err(error),
            },
        }
    }

    /// A call of [`sync::inspect_object`] that owns its inputs, so that another thread can run it.
    fn build_inspection(
        &self,
        manifest: &Arc<HashedManifest>,
        context: &InspectContext<'_>,
    ) -> impl FnOnce() -> InspectResult + Send + use<> {
        let manifest = manifest.clone();
        let hub_id = self.context.hub_id.clone();
        let work = self.work.clone();
        let history = self.history.clone();
        let object = context.object.clone();
        let live = context.live.clone();
        let autoscalers = context.autoscalers.to_vec();
        let interpreters = self.get_interpreters();
        move || {
            let context = InspectContext {
                hub_id: &hub_id,
                work: &work,
                history: &history,
                object: &object,
                live: &live,
                autoscalers: &autoscalers,
                interpreters: &interpreters,
            };
            sync::inspect_object(&manifest, &context)
        }
    }

    async fn list_autoscalers(&self) -> Result<Vec<Value>, Error> {
        let query = ListQuery {
            namespace: self.key.namespace().into(),
            ..ListQuery::new(AUTOSCALER)
        };
        match self.client.list_objects(&query).await {
            Err(error) if error.is_forbidden() || error.is_not_found() => Ok(Vec::new()),
            result => result,
        }
    }

    async fn apply_object_with_force(&self, mut body: Value) -> Result<Bytes, Error> {
        let send_apply = |body: &Value| {
            self.client
                .send_request(self.build_apply_request(body).with_force())
        };
        let mut result = send_apply(&body).await;
        if api::POD.matches_key(&self.key)
            && result.as_ref().is_err_and(Error::has_apply_fallback)
            && !body.get_metadata_field("uid").is_empty()
            && let Ok(admitted_pod) = self.dry_run_pod_creation(&body).await
        {
            sync::copy_admitted_values(&mut body, &admitted_pod);
            result = send_apply(&body).await;
        }
        match result {
            Ok(response) => Ok(response),
            Err(error) => {
                self.client
                    .recover_apply(&self.resource, &body, APPLY_OPTIONS, error)
                    .await
            }
        }
    }

    /// Returns `pod` as mutated by admission. The name is generated because the original is in use.
    async fn dry_run_pod_creation(&self, pod: &Value) -> Result<Value, Error> {
        let mut body = build_create_body(pod);
        let patch = json!({"metadata": {"name": null, "generateName": pod.name()}});
        json_patch::merge(&mut body, &patch);
        let path = self.resource.build_collection_path(self.key.namespace());
        let request = ApiRequest::create(path, &body).with_param("dryRun", "All");
        self.client.request_json(request).await
    }

    /// Executes the actions of [`sync::decide_recreation`] for `object`.
    async fn handle_rejected_update(
        &self,
        manifest: &HashedManifest,
        object: &Value,
        live: &LiveObject,
        update_error: Error,
    ) -> Result<SyncOutcome, Error> {
        let mut update = RejectedUpdate {
            policy: RecreationPolicy::from_live_object(&manifest.rendered, &self.work, live),
            has_invalid_fields: !update_error.get_invalid_fields().is_empty(),
            metadata_dry_run: None,
            creation_dry_run: None,
        };
        let mut creation_error = None;
        loop {
            match sync::decide_recreation(&update) {
                RecreationAction::DryRunMetadataUpdate => {
                    let result = self.dry_run_metadata_update().await;
                    update.metadata_dry_run = Some(DryRunResult::from_result(&result));
                }
                RecreationAction::DryRunCreation => {
                    let body = self.build_body(manifest);
                    let result = self
                        .client
                        .validate_replacement(&self.resource, &body, object)
                        .await;
                    update.creation_dry_run = Some(DryRunResult::from_result(&result));
                    creation_error = result.err();
                }
                RecreationAction::Recreate => {
                    tracing::info!(
                        object = %escape_control_chars(&self.key.to_string()),
                        "recreating the object to change an immutable field"
                    );
                    return self.delete_object(&live.uid).await;
                }
                RecreationAction::ReportUpdateError => return Err(update_error),
                RecreationAction::ReportCreationError => {
                    return Err(creation_error.unwrap_or(update_error));
                }
                RecreationAction::ReportImmutableField => {
                    let hint = format!(
                        "an immutable field changed (the annotation {}: \"true\" allows \
                         recreation)",
                        labels::RECREATE
                    );
                    return Err(update_error.with_message_prefix(&hint));
                }
            }
        }
    }

    async fn dry_run_metadata_update(&self) -> Result<Bytes, Error> {
        let patch = json!({"metadata": {"annotations": {labels::HASH: "dry-run"}}});
        let request = ApiRequest::merge_patch(self.build_path(), &patch)
            .with_param("dryRun", "All")
            .with_accept(METADATA_ONLY);
        self.client.send_request(request).await
    }

    async fn acquire_exclusive_ownership(&self, mut object: Value) -> Result<(), Error> {
        for _ in 0..MAX_CONFLICT_RETRIES * 2 {
            let Some(entries) = sync::remove_shared_ownership(&object) else {
                break;
            };
            let version = object.get_metadata_field("resourceVersion");
            let patch = json!({"metadata": {"resourceVersion": version, "managedFields": entries}});
            let request =
                ApiRequest::merge_patch(self.build_path(), &patch).with_accept(METADATA_ONLY);
            match self.client.send_request(request).await {
                Err(error) if error.is_conflict() => {}
                result => return result.map(drop),
            }
            object = self
                .client
                .request_json(ApiRequest::get(self.build_path()))
                .await?;
        }
        Ok(())
    }

    async fn get_live_object(&self) -> Result<Option<(Value, LiveObject)>, Error> {
        let request = ApiRequest::get(self.build_path());
        let Some(response) = ignore_not_found(self.client.send_request(request).await)? else {
            return Ok(None);
        };
        let object = parse_member_object(&response)?;
        let interpreters = self.get_builtin_status_rules();
        let live = self.decode_response(&response, interpreters.as_deref())?;
        Ok(Some((object, live)))
    }

    fn decode_response(
        &self,
        response: &[u8],
        interpreters: Option<&InterpreterRegistry>,
    ) -> Result<LiveObject, Error> {
        decode_live_object(
            response,
            &self.resource.api_version,
            self.key.kind(),
            interpreters,
        )
    }

    async fn delete_object(&self, uid: &ObjectUid) -> Result<SyncOutcome, Error> {
        let request = ApiRequest::delete(self.build_path(), Some(&uid.to_string()));
        self.send_removal(request).await
    }

    async fn send_removal(&self, request: ApiRequest) -> Result<SyncOutcome, Error> {
        let request = request.with_accept(METADATA_ONLY);
        ignore_not_found(self.client.send_request(request).await)?;
        Ok(SyncOutcome::Removed)
    }

    fn build_release_request(&self, uid: &ObjectUid) -> ApiRequest {
        let annotations: Value = sync::iter_hub_annotation_keys()
            .map(|key| (key, Value::Null))
            .collect();
        let metadata = json!({
            "uid": uid.to_string(),
            "labels": {labels::HUB: null},
            "annotations": annotations,
        });
        ApiRequest::merge_patch(self.build_path(), &json!({"metadata": metadata}))
    }
}

fn add_apply_params(request: ApiRequest) -> ApiRequest {
    // An apply always rejects unknown fields. Validation would only parse the body twice.
    request
        .with_param("fieldValidation", "Ignore")
        .with_accept(METADATA_ONLY)
}

pub(crate) fn decode_live_object(
    response: &[u8],
    api_version: &str,
    kind: &str,
    interpreters: Option<&InterpreterRegistry>,
) -> Result<LiveObject, Error> {
    let json = str::from_utf8(response).map_err(|error| Error::Decode(error.valid_up_to()))?;
    LiveObject::from_json(json, api_version, kind, interpreters)
        .map_err(|error| classify_decode_error(response, &error))
}

fn parse_member_object<T: DeserializeOwned>(response: &[u8]) -> Result<T, Error> {
    serde_json::from_slice(response).map_err(|error| classify_decode_error(response, &error))
}

/// [`Error::Decode`] pauses all requests to the member, so it is only for a `response` that is not
/// well-formed JSON. Any other failure concerns one object. `error` can quote a Secret's value.
fn classify_decode_error(response: &[u8], error: &serde_json::Error) -> Error {
    if serde_json::from_slice::<IgnoredAny>(response).is_err() {
        return Error::Decode(error.column());
    }
    let message = "cannot decode the member object: it is nested more than 127 levels deep, or has \
                   an invalid value";
    Error::from_status(StatusCode::UNPROCESSABLE_ENTITY, message)
}

/// The status of an object whose request failed with `error`.
pub(crate) fn build_error_status(error: &Error) -> ObjectSyncStatus {
    let state = if error.is_persistent() || (error.has_response() && !error.is_throttled()) {
        SyncState::Failed
    } else {
        SyncState::Pending
    };
    ObjectSyncStatus::new(state, truncate_text(&error.to_string(), MAX_MESSAGE_BYTES))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_malformed_response_counts_as_unavailable_server() {
        let nested = format!(r#"{{"spec":{}{}}}"#, "[".repeat(200), "]".repeat(200));
        let error = parse_member_object::<Value>(nested.as_bytes()).unwrap_err();
        assert!(!error.is_server_unavailable());
        assert_eq!(build_error_status(&error).state, SyncState::Failed);
        let error = parse_member_object::<Value>(br#"{"spec":"#).unwrap_err();
        assert!(error.is_server_unavailable());
    }
}
