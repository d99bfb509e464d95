//! The operator's API requests and execs on a member.

use std::iter;
use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;
use serde_json::Value;

use super::exec_limiter::{ExecLimiter, PodResponsiveness};
use crate::api::exec::ExecCommand;
use crate::api::labels::HUB;
use crate::api::object::{ObjectExt, truncate_text};
use crate::api::{self, DecodeError, KnownResource};
use crate::database::render::labels::{COMPONENT, CONFIG_HASH, INSTANCE};
use crate::database::render::{ConfigReloadSpec, RoleProbeConfig};
use crate::database::replication::{
    GroupEvent, Mutation, MutationAction, ObservedConfigMap, ObservedObject, ObservedReplicaGroup,
    RoleObservation, RoleProbeError, build_config_rejected_patch, decode_observed_object,
    parse_probe_output,
};
use crate::runtime::client::{
    ApiRequest, Client, Error, EventType, ListQuery, METADATA_ONLY, ServedResource,
    build_object_path,
};

/// The lower bound of all exec timeouts. Definitions specify 1 s, which assumes a sidecar, whereas
/// an exec passes through the API server and the kubelet.
pub(crate) const MIN_EXEC_TIMEOUT: Duration = Duration::from_secs(10);
/// A reload command may validate the files and restart a server.
const RELOAD_TIMEOUT: Duration = Duration::from_secs(60);
const MAX_EXEC_ERROR_LENGTH: usize = 200;

/// Why a replica group cannot be read or reconciled.
#[derive(Debug, thiserror::Error)]
pub(crate) enum OperatorError {
    /// An API request failed.
    #[error(transparent)]
    Request(#[from] Error),
    /// An object or one of its annotations cannot be decoded.
    #[error(transparent)]
    Decode(#[from] DecodeError),
}

async fn list_objects_by_labels(
    member: &Client,
    kind: KnownResource,
    namespace: &str,
    selector: &str,
) -> Result<Vec<Value>, Error> {
    let query = ListQuery {
        namespace: namespace.to_owned(),
        label_selector: selector.to_owned(),
        ..ListQuery::new(kind)
    };
    member.list_objects(&query).await
}

/// Returns the StatefulSets of `database` on `member`.
pub(crate) async fn list_stateful_sets(
    member: &Client,
    namespace: &str,
    database: &str,
) -> Result<Vec<Value>, Error> {
    let selector = format!("{HUB},{COMPONENT}");
    let mut stateful_sets =
        list_objects_by_labels(member, api::STATEFUL_SET, namespace, &selector).await?;
    stateful_sets.retain(|stateful_set| stateful_set.get_label(INSTANCE) == Some(database));
    Ok(stateful_sets)
}

/// Lists the pods, Jobs and PVCs of `stateful_set`. Returns `None` if it is not a database's.
pub(crate) async fn read_replica_group(
    member: &Client,
    stateful_set: Value,
) -> Result<Option<ObservedReplicaGroup>, OperatorError> {
    let selector = ObservedReplicaGroup::build_label_selector(&stateful_set);
    let list_kind =
        |kind| list_objects_by_labels(member, kind, stateful_set.namespace(), &selector);
    let (pods, jobs, pvcs) = tokio::try_join!(
        list_kind(api::POD),
        list_kind(api::JOB),
        list_kind(api::PVC)
    )?;
    Ok(ObservedReplicaGroup::new(
        stateful_set,
        &pods,
        &jobs,
        &pvcs,
        Timestamp::now(),
    )?)
}

/// A member's client, bound to the namespace of one replica group.
#[derive(Clone)]
pub(crate) struct NamespacedClient {
    pub(crate) member: Client,
    pub(crate) namespace: String,
    /// Shared by all groups on the member.
    pub(crate) exec_limiter: Arc<ExecLimiter>,
    /// Selects the queue of this client's execs.
    pub(crate) responsiveness: PodResponsiveness,
}

impl NamespacedClient {
    /// Returns a client for the execs on a pod with `responsiveness`.
    pub(crate) fn with_responsiveness(&self, responsiveness: PodResponsiveness) -> Self {
        Self {
            responsiveness,
            ..self.clone()
        }
    }

    pub(crate) async fn get_object(
        &self,
        kind: KnownResource,
        name: &str,
    ) -> Result<Option<Value>, Error> {
        self.member
            .get_object(build_object_path(kind, &self.namespace, name))
            .await
    }

    pub(crate) async fn get_config_map(
        &self,
        name: &str,
    ) -> Result<Option<ObservedConfigMap>, OperatorError> {
        let object = self.get_object(api::CONFIG_MAP, name).await?;
        Ok(object.as_ref().map(decode_observed_object).transpose()?)
    }

    pub(crate) async fn list_objects(
        &self,
        kind: KnownResource,
        selector: &str,
    ) -> Result<Vec<Value>, Error> {
        list_objects_by_labels(&self.member, kind, &self.namespace, selector).await
    }

    pub(crate) async fn send_mutation(&self, mutation: &Mutation) -> Result<(), Error> {
        let kind = mutation.kind.kind;
        let name = &mutation.name;
        let path = build_object_path(mutation.kind, &self.namespace, name);
        let request = match &mutation.action {
            MutationAction::Create(object) => {
                tracing::info!("creating {kind} {name}");
                let resource = ServedResource::from(mutation.kind);
                ApiRequest::create(resource.build_collection_path(&self.namespace), object)
            }
            MutationAction::Patch(patch) => {
                ApiRequest::merge_patch(path, patch).with_accept(METADATA_ONLY)
            }
            MutationAction::Delete(uid) => {
                tracing::info!("deleting {kind} {name}");
                ApiRequest::delete(path, Some(uid))
            }
        };
        self.member.send_request(request).await.map(drop)
    }

    /// Sends `mutations` in order and stops at the first failure. Returns a status message if the
    /// member rejected the mutation, and an error if a retry with a new observation may succeed.
    pub(crate) async fn send_mutations(
        &self,
        mutations: &[Mutation],
    ) -> Result<Option<String>, Error> {
        for mutation in mutations {
            let Err(error) = self.send_mutation(mutation).await else {
                continue;
            };
            let is_stale = !matches!(mutation.action, MutationAction::Create(_))
                && (error.is_precondition_failure() || error.is_not_found());
            if is_stale || !error.is_client_error() {
                return Err(error);
            }
            return Ok(Some(format!(
                "the member rejected {} {}: {error}",
                mutation.kind.kind, mutation.name
            )));
        }
        Ok(None)
    }

    /// Logs `event` and creates an Event for the StatefulSet with `name` and `uid`.
    pub(crate) async fn record_event(&self, name: &str, uid: &str, event: &GroupEvent) {
        tracing::info!(
            reason = event.reason,
            warning = event.is_warning,
            "{}",
            event.message
        );
        let key = api::STATEFUL_SET.build_key(&self.namespace, name);
        let event_type = if event.is_warning {
            EventType::Warning
        } else {
            EventType::Normal
        };
        let request = ApiRequest::create_event(
            (api::STATEFUL_SET.api_version, &key, uid),
            event_type,
            &event.reason,
            &event.message,
        );
        if let Err(error) = self.member.send_request(request).await {
            tracing::debug!(%error, "cannot create an Event for {key}");
        }
    }

    /// Runs `exec` in `pod` and returns its standard output.
    pub(crate) async fn run_command(
        &self,
        pod: &str,
        exec: &ExecCommand,
        timeout: Duration,
    ) -> Result<String, RoleProbeError> {
        // Boxed, since `run_exec` would store the large future twice.
        let execution = Box::pin(
            self.member
                .exec_command(&self.namespace, pod, exec, timeout),
        );
        match self
            .exec_limiter
            .run_exec(self.responsiveness, execution)
            .await
        {
            Ok(stdout) => stdout.ok_or(RoleProbeError::NoResponse),
            Err(error) => Err(RoleProbeError::Unreachable(truncate_text(
                &error.to_string(),
                MAX_EXEC_ERROR_LENGTH,
            ))),
        }
    }

    /// Runs `commands` in order, appending the output of each to the next as an argument.
    pub(crate) async fn probe_role(
        &self,
        pod: &str,
        probe: &RoleProbeConfig,
        commands: Vec<ExecCommand>,
    ) -> Result<Vec<RoleObservation>, RoleProbeError> {
        let timeout =
            Duration::from_secs(probe.timeout_seconds.unsigned_abs().into()).max(MIN_EXEC_TIMEOUT);
        let mut output = None;
        for mut exec in commands {
            exec.command.extend(output);
            let stdout = self.run_command(pod, &exec, timeout).await?;
            output = Some(stdout.trim().to_owned());
        }
        parse_probe_output(&probe.handler, &output.unwrap_or_default())
            .ok_or(RoleProbeError::NoResponse)
    }

    /// Runs each of `reloads` in `pod`, then sends `loaded_patch`. Returns `None` on any failure, and
    /// while the kubelet has not updated the mounted files.
    pub(crate) async fn reload_config(
        &self,
        pod: &str,
        reloads: &[ConfigReloadSpec],
        loaded_patch: &Mutation,
    ) -> Option<()> {
        for reload in reloads {
            let config_map = self.get_config_map(&reload.config_map).await.ok()??;
            if config_map.data.is_empty()
                || config_map.get_annotation(CONFIG_HASH) != Some(&reload.hash)
            {
                return None;
            }
            let build_exec = |command| ExecCommand {
                container: reload.container.clone(),
                command,
            };
            let paths = config_map
                .data
                .keys()
                .map(|file| format!("{}/{file}", reload.mount_path));
            let read_exec = build_exec(iter::once("cat".to_owned()).chain(paths).collect());
            let mounted_text = self
                .run_command(pod, &read_exec, MIN_EXEC_TIMEOUT)
                .await
                .ok()?;
            if mounted_text != config_map.data.into_values().collect::<String>() {
                return None;
            }
            let reload_exec = build_exec(reload.command.clone());
            let output = self
                .run_command(pod, &reload_exec, RELOAD_TIMEOUT)
                .await
                .ok()?;
            if let Some(rejected_patch) = build_config_rejected_patch(loaded_patch, &output) {
                return self.send_mutation(&rejected_patch).await.ok();
            }
        }
        self.send_mutation(loaded_patch).await.ok()
    }
}
