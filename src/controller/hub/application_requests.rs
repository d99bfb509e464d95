//! Runs the tasks of applications: renders, the collection of one member's generated values, and
//! the writes of the Secrets that store both.

use std::sync::Arc;

use serde_json::Value;

use super::state::{ApplicationRequest, ApplicationTaskError, ApplicationTaskId, HubEvent};
use crate::api::SECRET;
use crate::api::labels::SYSTEM_NAMESPACE;
use crate::api::object::{ObjectExt, ObjectKey};
use crate::application::{RenderOutput, RenderRequest};
use crate::helm::{RenderError, Renderer};
use crate::propagation::plan::{ApplicationTask, MemberValuesTask, application_storage as storage};
use crate::runtime::client::{
    ApiRequest, Client, Error, METADATA_ONLY, ServedResource, build_object_path, ignore_not_found,
};

impl ApplicationTaskError {
    fn from_message(message: impl ToString) -> Self {
        Self {
            message: Some(message.to_string()),
            is_transient: false,
        }
    }
}

impl From<Error> for ApplicationTaskError {
    fn from(error: Error) -> Self {
        Self {
            message: (!error.is_conflict()).then(|| error.to_string()),
            is_transient: true,
        }
    }
}

impl From<RenderError> for ApplicationTaskError {
    fn from(error: RenderError) -> Self {
        Self {
            message: Some(error.to_string()),
            is_transient: error.is_transient(),
        }
    }
}

/// The clients that one request of one application uses.
pub(super) struct ApplicationClient {
    pub(super) hub_client: Client,
    /// Set for a [`MemberValuesTask`] whose member is ready.
    pub(super) member_client: Option<Client>,
    pub(super) renderer: Renderer,
    pub(super) id: ApplicationTaskId,
}

impl ApplicationClient {
    pub(super) async fn run_request(self, request: Box<ApplicationRequest>) -> HubEvent {
        HubEvent::ApplicationTaskCompleted {
            result: self.send_request(*request).await,
            id: self.id,
        }
    }

    async fn send_request(&self, request: ApplicationRequest) -> Result<(), ApplicationTaskError> {
        let deletion = match request {
            ApplicationRequest::RunTask(ApplicationTask {
                request, member, ..
            }) => {
                return match member {
                    Some(member) => self.store_member_values(&request, member).await,
                    None => self.store_output(&request).await,
                };
            }
            ApplicationRequest::StoreHooks(secret) => return self.apply_secret(&secret).await,
            ApplicationRequest::DeleteSecret => {
                ApiRequest::delete(build_secret_path(self.id.target.name()), None)
            }
            ApplicationRequest::DeleteAllSecrets => {
                let id = storage::compute_application_id(&self.id.application);
                ApiRequest::delete(build_secret_collection_path(), None).with_param(
                    "labelSelector",
                    &format!("{}={id}", storage::APPLICATION_LABEL),
                )
            }
        };
        ignore_not_found(self.hub_client.send_request(deletion).await)?;
        Ok(())
    }

    async fn store_output(&self, request: &RenderRequest) -> Result<(), ApplicationTaskError> {
        let ApplicationTaskId {
            application,
            target,
        } = self.id.clone();
        let output = (self
            .renderer
            .render(&self.hub_client, &application, request))
        .await?;
        let encode_output = move || storage::encode_output(&application, &target, &output);
        for secret in run_blocking(encode_output)
            .await?
            .map_err(ApplicationTaskError::from_message)?
        {
            // An interrupted task may have left some chunks of another render.
            self.apply_secret(&secret).await?;
        }
        Ok(())
    }

    async fn apply_secret(&self, secret: &Value) -> Result<(), ApplicationTaskError> {
        let write = ApiRequest::apply(build_secret_path(secret.name()), secret.to_string());
        self.hub_client
            .send_request(write.with_force().with_accept(METADATA_ONLY))
            .await?;
        Ok(())
    }

    async fn store_member_values(
        &self,
        request: &RenderRequest,
        task: MemberValuesTask,
    ) -> Result<(), ApplicationTaskError> {
        let ApplicationTaskId {
            application,
            target,
        } = &self.id;
        let live_objects = self.get_live_objects(&task.output).await?;
        let sample =
            (self
                .renderer
                .render_sample(&self.hub_client, application, request, &task.output))
            .await?;
        let (output, stored_values) = (Arc::clone(&task.output), task.stored_values);
        let values = run_blocking(move || {
            let now = jiff::Timestamp::now();
            let values = output.collect_values(&stored_values, &live_objects, &sample, now);
            let is_complete = (0..output.objects.len())
                .filter(|index| output.is_generated(*index))
                .all(|index| output.substitute_object(index, &values).is_some());
            (is_complete && !output.has_outdated_values(&values)).then_some(values)
        });
        let values = values.await?.ok_or_else(|| {
            ApplicationTaskError::from_message(
                "another render of the same values lacks a generated field",
            )
        })?;
        let mut secret = storage::encode_values(application, target, &values);
        // The precondition keeps a stale cache from replacing values that a member already has.
        let write = match task.secret_version {
            Some(version) => {
                secret["metadata"]["resourceVersion"] = version.to_string().into();
                ApiRequest::replace(build_secret_path(target.name()), &secret)
            }
            None => ApiRequest::create(build_secret_collection_path(), &secret),
        };
        self.hub_client
            .send_request(write.with_accept(METADATA_ONLY))
            .await?;
        Ok(())
    }

    /// The member's versions of the objects of `output` that have generated values.
    async fn get_live_objects(
        &self,
        output: &RenderOutput,
    ) -> Result<Vec<Value>, ApplicationTaskError> {
        let client = self.member_client.as_ref().ok_or(ApplicationTaskError {
            message: None,
            is_transient: true,
        })?;
        let mut live_objects = Vec::new();
        for (index, object) in output.objects.iter().enumerate() {
            if output.is_generated(index)
                && let Some(resource) = client
                    .discover_resource(object.api_version(), object.kind())
                    .await?
                && is_readable(&self.id.application, object, &resource)
            {
                let path = resource.build_object_path(object.namespace(), object.name());
                live_objects.extend(client.get_object(path).await?);
            }
        }
        Ok(live_objects)
    }
}

/// An Application must not copy a value from outside its namespace.
fn is_readable(application: &ObjectKey, object: &Value, resource: &ServedResource) -> bool {
    application.namespace().is_empty()
        || (resource.namespaced && object.namespace() == application.namespace())
}

/// Keeps the encoding of a large output off the event loop's thread.
async fn run_blocking<T: Send + 'static>(
    compute: impl FnOnce() -> T + Send + 'static,
) -> Result<T, ApplicationTaskError> {
    let result = tokio::task::spawn_blocking(compute).await;
    result.map_err(|_| ApplicationTaskError::from_message("the task panicked: see the hub's log"))
}

fn build_secret_path(name: &str) -> String {
    build_object_path(SECRET, SYSTEM_NAMESPACE, name)
}

fn build_secret_collection_path() -> String {
    ServedResource::from(SECRET).build_collection_path(SYSTEM_NAMESPACE)
}
