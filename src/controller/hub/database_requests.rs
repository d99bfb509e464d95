//! Runs database tasks: finalizer patches on the hub, and the adoption, renewal or cleanup for one
//! member.

use std::collections::HashMap;
use std::sync::Arc;

use futures::future::{OptionFuture, try_join_all};
use jiff::Timestamp;
use serde_json::{Value, json};
use tokio::sync::Semaphore;

use super::state::{
    DatabaseRequest, DatabaseTaskError, DatabaseTaskId, DatabaseTaskResult, FinalizerPatch,
    HubEvent, MemberTask,
};
use crate::api::labels::SYSTEM_NAMESPACE;
use crate::api::object::{ObjectExt, ObjectKey};
use crate::api::{self, KnownResource, PERSISTENT_VOLUME, PVC, STATEFUL_SET};
use crate::database::render::backup::{BACKUP, DATA_KINDS, VOLUME_SNAPSHOT};
use crate::database::render::{
    GenerationInputs, MemberSecretRecord, RetentionAction, TerminationPolicy, is_retained_volume,
    labels,
};
use crate::propagation::plan::{CleanupResult, DatabaseTask};
use crate::runtime::client::{
    ApiRequest, Client, ListQuery, METADATA_ONLY, ServedResource, build_object_path,
    ignore_not_found,
};

const MAX_CONCURRENT_TASKS_PER_MEMBER: usize = 4;

pub(crate) struct DatabaseTaskRunner {
    hub_client: Client,
    hub_id: String,
    permits_by_cluster: HashMap<String, Arc<Semaphore>>,
}

impl DatabaseTaskRunner {
    pub(crate) fn new(hub_client: Client, hub_id: String) -> Self {
        Self {
            hub_client,
            hub_id,
            permits_by_cluster: HashMap::new(),
        }
    }

    pub(crate) fn build_task(
        &mut self,
        id: DatabaseTaskId,
        request: Box<DatabaseRequest>,
        get_member_client: &dyn Fn(&str) -> Option<Client>,
    ) -> impl Future<Output = HubEvent> + use<> {
        let mut client = DatabaseClient {
            hub_client: self.hub_client.clone(),
            hub_id: self.hub_id.clone(),
            member_client: None,
            database: id.database.clone(),
        };
        let mut permits = None;
        if let DatabaseRequest::RunMemberTask(MemberTask { cluster, .. }) = &*request {
            client.member_client = get_member_client(cluster);
            let create_permits = || Arc::new(Semaphore::new(MAX_CONCURRENT_TASKS_PER_MEMBER));
            permits = Some(
                self.permits_by_cluster
                    .entry(cluster.clone())
                    .or_insert_with(create_permits)
                    .clone(),
            );
        }
        async move {
            let _permit = OptionFuture::from(permits.map(Semaphore::acquire_owned)).await;
            HubEvent::DatabaseTaskCompleted {
                id,
                result: client.send_request(*request).await,
            }
        }
    }
}

/// The clients of the hub and of one member, bound to one database.
struct DatabaseClient {
    hub_client: Client,
    hub_id: String,
    member_client: Option<Client>,
    database: ObjectKey,
}

impl DatabaseClient {
    async fn send_request(&self, request: DatabaseRequest) -> DatabaseTaskResult {
        match request {
            DatabaseRequest::AddFinalizer(patch) => {
                self.hub_client
                    .send_request(self.build_finalizer_request(&patch))
                    .await?;
            }
            DatabaseRequest::RemoveFinalizer { uid, patch } => {
                let secrets =
                    ServedResource::from(api::SECRET).build_collection_path(SYSTEM_NAMESPACE);
                let selector = format!("{}={uid}", labels::GENERATED_FOR);
                self.hub_client
                    .send_request(
                        ApiRequest::delete(secrets, None).with_param("labelSelector", &selector),
                    )
                    .await?;
                ignore_not_found(
                    self.hub_client
                        .send_request(self.build_finalizer_request(&patch))
                        .await,
                )?;
            }
            DatabaseRequest::RunMemberTask(task) => return self.run_member_task(task).await,
        }
        Ok(None)
    }

    fn build_finalizer_request(&self, patch: &FinalizerPatch) -> ApiRequest {
        let path = build_object_path(
            api::DATABASE,
            self.database.namespace(),
            self.database.name(),
        );
        let metadata = json!({
            "resourceVersion": patch.resource_version.to_string(),
            "finalizers": patch.finalizers,
        });
        ApiRequest::merge_patch(path, &json!({"metadata": metadata})).with_accept(METADATA_ONLY)
    }

    /// Every task but a cleanup ends by writing the secret record.
    async fn run_member_task(&self, task: MemberTask) -> DatabaseTaskResult {
        let MemberTask {
            cluster,
            task,
            record,
            secret_version,
        } = task;
        let record = match task {
            DatabaseTask::Adopt {
                rendered_database,
                overwrite,
            } => {
                let existing = self
                    .list_database_objects(&[api::SECRET, api::CONFIG_MAP, STATEFUL_SET, PVC])
                    .await?;
                let required_owner = (!overwrite).then_some(self.hub_id.as_str());
                MemberSecretRecord::from_member_objects(
                    &rendered_database,
                    &existing,
                    required_owner,
                    &generate_inputs()?,
                )
            }
            DatabaseTask::Renew(rendered_database) => record
                .ok_or(DatabaseTaskError::Transient)?
                .into_renewed(&rendered_database, &generate_inputs()?),
            DatabaseTask::CleanUp {
                policy,
                last_applied,
                content_hash,
            } => {
                let has_retained_data = self.clean_up_data(policy, &last_applied).await?;
                return Ok(Some(CleanupResult {
                    content_hash,
                    has_retained_data,
                }));
            }
        };
        let mut secret = record
            .map_err(DatabaseTaskError::Reportable)?
            .to_secret(&self.database, &cluster);
        let request = match secret_version {
            Some(version) => {
                secret["metadata"]["resourceVersion"] = version.to_string().into();
                ApiRequest::replace(
                    build_object_path(api::SECRET, secret.namespace(), secret.name()),
                    &secret,
                )
            }
            None => ApiRequest::create(
                ServedResource::from(api::SECRET).build_collection_path(secret.namespace()),
                &secret,
            ),
        };
        self.hub_client
            .send_request(request.with_accept(METADATA_ONLY))
            .await?;
        Ok(None)
    }

    fn get_member_client(&self) -> Result<&Client, DatabaseTaskError> {
        self.member_client
            .as_ref()
            .ok_or(DatabaseTaskError::Transient)
    }

    /// Lists the member's objects whose instance label is the database's name. An unserved resource
    /// has none.
    async fn list_database_objects(
        &self,
        resources: &[KnownResource],
    ) -> Result<Vec<Value>, DatabaseTaskError> {
        let client = self.get_member_client()?;
        let list_objects = |resource: KnownResource| async move {
            let query = ListQuery {
                namespace: self.database.namespace().to_owned(),
                label_selector: format!("{}={}", labels::INSTANCE, self.database.name()),
                ..ListQuery::new(resource)
            };
            match ignore_not_found(client.list_objects(&query).await) {
                // A hub without permission to list these resources has created none.
                Err(error)
                    if error.is_forbidden() && [VOLUME_SNAPSHOT, BACKUP].contains(&resource) =>
                {
                    Ok(Vec::new())
                }
                result => result.map(Option::unwrap_or_default),
            }
        };
        Ok(try_join_all(resources.iter().copied().map(list_objects))
            .await?
            .into_iter()
            .flatten()
            .collect())
    }

    /// Returns whether any data is retained.
    async fn clean_up_data(
        &self,
        policy: TerminationPolicy,
        last_applied: &str,
    ) -> Result<bool, DatabaseTaskError> {
        let objects = self
            .list_database_objects(&[&[STATEFUL_SET], &DATA_KINDS[..]].concat())
            .await?;
        let actions = policy.decide_retention_actions(&objects);
        for resource in DATA_KINDS {
            for (object, action) in actions
                .iter()
                .filter(|(object, _)| object.kind() == resource.kind)
            {
                let path = build_object_path(resource, object.namespace(), object.name());
                let uid = object.get_metadata_field("uid");
                let request = match action {
                    RetentionAction::Keep => continue,
                    RetentionAction::Delete => ApiRequest::delete(path, Some(uid)),
                    RetentionAction::Annotate => {
                        let annotations = json!({labels::LAST_APPLIED_CLUSTER: last_applied});
                        ApiRequest::merge_patch(
                            path,
                            &json!({"metadata": {"uid": uid, "annotations": annotations}}),
                        )
                    }
                };
                ignore_not_found(self.get_member_client()?.send_request(request).await)?;
            }
        }
        let has_retained_object = actions
            .iter()
            .any(|(_, action)| *action != RetentionAction::Delete);
        Ok(has_retained_object || self.has_retained_volume().await?)
    }

    /// Lists the PersistentVolumes, since a repeated cleanup finds no PVC that refers to them. True
    /// if the hub may not list them, because a deleted password cannot be recovered.
    async fn has_retained_volume(&self) -> Result<bool, DatabaseTaskError> {
        let query = ListQuery::new(PERSISTENT_VOLUME);
        match self.get_member_client()?.list_objects(&query).await {
            Err(error) if error.is_forbidden() => Ok(true),
            volumes => Ok(volumes?.iter().any(|volume| {
                is_retained_volume(volume, self.database.namespace(), self.database.name())
            })),
        }
    }
}

fn generate_inputs() -> Result<GenerationInputs, DatabaseTaskError> {
    let mut seed = [0; 32];
    getrandom::fill(&mut seed).map_err(|error| {
        DatabaseTaskError::Reportable(format!("cannot generate a random seed: {error}"))
    })?;
    Ok(GenerationInputs {
        now: Timestamp::now(),
        seed,
        generate_key: rcgen::KeyPair::generate,
    })
}
