//! The hub's Secrets of a replicated database: its [`ReplicationState`] and its shared record.

use std::sync::Arc;
use std::time::Duration;

use serde_json::{Value, json};

use super::observer::list_database_objects;
use crate::api::labels::SYSTEM_NAMESPACE;
use crate::api::object::{ObjectExt, ObjectKey, set_metadata_entry};
use crate::api::replication::REPLICATION_POLICY;
use crate::api::{DATABASE, SECRET, STATEFUL_SET};
use crate::controller::federation::FederationContext;
use crate::database::render::MemberSecretRecord;
use crate::database::render::cross_cluster::{APPROVED_REVISION, ReplicationState, SHARED_RECORD};
use crate::database::render::labels::GENERATED_FOR;
use crate::federation::replication::MemberObservations;
use crate::runtime::client::{
    ApiRequest, Client, Error, ListQuery, ServedResource, build_object_path,
};
use crate::runtime::reflector::Reflector;

/// Label on the state of a database whose primary may wait for update approvals.
const MANAGED_LABEL: &str = "pennant.dev/replication-managed";
const RELEASE_RETRY_INTERVAL: Duration = Duration::from_secs(30);

fn build_secret_path(key: &ObjectKey) -> String {
    build_object_path(SECRET, key.namespace(), key.name())
}

/// Creates `secret`, or replaces `existing` with it.
async fn write_secret(
    hub: &Client,
    mut secret: Value,
    existing: Option<&Value>,
) -> Result<(), Error> {
    let request = match existing {
        Some(existing) => {
            secret["metadata"]["resourceVersion"] = existing["metadata"]["resourceVersion"].clone();
            ApiRequest::replace(build_secret_path(&secret.to_key()), &secret)
        }
        None => ApiRequest::create(
            ServedResource::from(SECRET).build_collection_path(SYSTEM_NAMESPACE),
            &secret,
        ),
    };
    hub.send_request(request).await.map(drop)
}

/// Stores `state`, after the shared record. Returns false while there is no record to share.
pub(super) async fn store_state(
    hub: &Client,
    state: &ReplicationState,
    members: &MemberObservations,
) -> Result<bool, Error> {
    if !create_shared_record(hub, state, members).await? {
        return Ok(false);
    }
    let mut secret = state.to_secret();
    set_metadata_entry(&mut secret, "labels", MANAGED_LABEL, "true");
    let existing = hub.get_object(build_secret_path(&secret.to_key())).await?;
    let is_current = |existing: &Value| {
        existing["data"] == secret["data"] && existing.labels() == secret.labels()
    };
    if !existing.as_ref().is_some_and(is_current) {
        write_secret(hub, secret, existing.as_ref()).await?;
    }
    Ok(true)
}

/// Copies the first primary's passwords and certificates. A hub that has lost its records adopts
/// them from any member that was replicated.
async fn create_shared_record(
    hub: &Client,
    state: &ReplicationState,
    members: &MemberObservations,
) -> Result<bool, Error> {
    let database = state.get_database_key();
    let read_record = |member: &str| {
        hub.get_object(build_secret_path(&MemberSecretRecord::build_secret_key(
            &database, member,
        )))
    };
    let is_current = |secret: &Value| secret.get_label(GENERATED_FOR) == Some(&state.database_uid);
    let existing = read_record(SHARED_RECORD).await?;
    if existing.as_ref().is_some_and(is_current) {
        return Ok(true);
    }
    let replicated = (members.iter()).filter(|(_, member)| {
        member
            .store
            .as_ref()
            .is_some_and(|store| store.record.is_some())
    });
    let sources: Vec<_> = [&state.origin]
        .into_iter()
        .chain(replicated.map(|(name, _)| name))
        .collect();
    for source in sources {
        if let Some(mut secret) = read_record(source).await?.filter(is_current) {
            let key = MemberSecretRecord::build_secret_key(&database, SHARED_RECORD);
            secret["metadata"] = json!({
                "name": key.name(),
                "namespace": key.namespace(),
                "labels": {GENERATED_FOR: state.database_uid},
            });
            write_secret(hub, secret, existing.as_ref()).await?;
            return Ok(true);
        }
    }
    Ok(false)
}

/// Lets the primary of a database whose policy was deleted be updated without approvals.
pub(super) async fn release_unmanaged_databases(context: &Arc<FederationContext>) {
    let get_database_key = |policy: Value| {
        DATABASE.build_key(
            policy.namespace(),
            policy["spec"]["database"].as_str().unwrap_or_default(),
        )
    };
    let queries = vec![ListQuery::new(REPLICATION_POLICY)];
    let mut policies = Reflector::watch_projections(&context.hub, queries, get_database_key);
    loop {
        policies.wait_until_listed().await;
        if release_databases(context, &policies.list_values())
            .await
            .unwrap_or(false)
        {
            policies.wait_for_change().await;
        } else {
            _ = tokio::time::timeout(RELEASE_RETRY_INTERVAL, policies.wait_for_change()).await;
        }
    }
}

/// Returns whether every database other than `managed` is released.
async fn release_databases(
    context: &FederationContext,
    managed: &[ObjectKey],
) -> Result<bool, Error> {
    let query = ListQuery {
        namespace: SYSTEM_NAMESPACE.into(),
        label_selector: MANAGED_LABEL.into(),
        ..ListQuery::new(SECRET)
    };
    let mut is_complete = true;
    for secret in context.hub.list_objects(&query).await? {
        let state = ReplicationState::from_secret(&secret);
        let Some(state) = state.filter(|state| !managed.contains(&state.get_database_key())) else {
            continue;
        };
        let Some((_, client)) = context.get_member_client(&state.primary) else {
            is_complete = false;
            continue;
        };
        for stateful_set in
            list_database_objects(&client, STATEFUL_SET, &state.get_database_key()).await?
        {
            let path = build_object_path(STATEFUL_SET, &state.namespace, stateful_set.name());
            let patch = json!({"metadata": {"annotations": {APPROVED_REVISION: null}}});
            client
                .send_request(ApiRequest::merge_patch(path, &patch))
                .await?;
        }
        write_secret(&context.hub, state.to_secret(), Some(&secret)).await?;
    }
    Ok(is_complete)
}
