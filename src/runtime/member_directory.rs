//! The members that the leading hub serves, for its gateway: their clients and their tunnels.

use std::collections::HashMap;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use serde_json::Value;
use tokio::sync::Notify;

use super::client::{Client, TunnelKind, TunnelReservation, TunnelSet};
use super::connect::build_member_client;
use crate::api::cluster::{Cluster, SyncMode};

/// A member, as the gateway's users reach it.
pub(crate) struct DirectoryMember {
    /// It shares no connection with the member's controller. The error says why there is none.
    pub(crate) client: Result<Client, String>,
}

struct MemberEntry {
    cluster: Arc<Cluster>,
    secret: Option<Arc<Value>>,
    /// Built on first use.
    client: Option<Client>,
    tunnels: TunnelSet,
}

impl MemberEntry {
    fn get_or_build_client(&mut self) -> Result<Client, String> {
        let name = &self.cluster.name;
        // Only the prober verifies that the endpoint is the cluster of `spec.id`.
        if !self.cluster.is_ready() {
            return Err(format!("member {name} is not ready"));
        }
        if let Some(client) = &self.client {
            return Ok(client.clone());
        }
        let client = match (self.cluster.spec.sync_mode, &self.secret) {
            (SyncMode::Pull, _) => {
                Client::from_tunnels(name, self.tunnels.clone().prefer_bulk_tunnel())
                    .map_err(|error| error.to_string())
            }
            (SyncMode::Push, Some(secret)) => {
                build_member_client(&self.cluster, secret).map_err(|error| error.to_string())
            }
            (SyncMode::Push, None) => Err(format!("the hub has no credential for member {name}")),
        }?;
        Ok(self.client.insert(client).clone())
    }
}

/// Written by the hub's event loop. It is empty on a standby.
#[derive(Default)]
pub(crate) struct MemberDirectory {
    entries: Mutex<HashMap<String, MemberEntry>>,
    agent_changed: Notify,
    /// Whether the hub has added every Cluster of its initial list.
    is_complete: AtomicBool,
}

impl MemberDirectory {
    fn lock_entries(&self) -> MutexGuard<'_, HashMap<String, MemberEntry>> {
        self.entries.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Closes the member's tunnels if `cluster` no longer accepts their agent.
    pub(crate) fn set_member(&self, cluster: &Arc<Cluster>, secret: Option<&Arc<Value>>) {
        let mut entries = self.lock_entries();
        let entry = entries
            .entry(cluster.name.clone())
            .or_insert_with(|| MemberEntry {
                cluster: Arc::default(),
                secret: None,
                client: None,
                tunnels: TunnelSet::default(),
            });
        if entry.cluster.agent_id != cluster.agent_id {
            entry.tunnels.close_tunnels();
            self.agent_changed.notify_waiters();
        }
        if entry.cluster.spec != cluster.spec || entry.secret.as_ref() != secret {
            entry.client = None;
        }
        entry.cluster = cluster.clone();
        entry.secret = secret.cloned();
    }

    /// Also closes the member's tunnels.
    pub(crate) fn remove_member(&self, name: &str) {
        if let Some(entry) = self.lock_entries().remove(name) {
            entry.tunnels.close_tunnels();
        }
    }

    pub(crate) fn get_member(&self, name: &str) -> Option<DirectoryMember> {
        let mut entries = self.lock_entries();
        let entry = entries.get_mut(name)?;
        Some(DirectoryMember {
            client: entry.get_or_build_client(),
        })
    }

    pub(crate) fn mark_complete(&self) {
        self.is_complete.store(true, Ordering::Release);
    }

    /// The names of the members whose `spec.id` is `cluster_id`. `None` until the directory is
    /// complete.
    pub(crate) fn list_names_with_id(&self, cluster_id: &str) -> Option<Vec<String>> {
        self.is_complete.load(Ordering::Acquire).then(|| {
            (self.lock_entries().iter())
                .filter(|(_, entry)| entry.cluster.spec.id == cluster_id)
                .map(|(name, _)| name.clone())
                .collect()
        })
    }

    /// An unknown member has an empty set.
    pub(crate) fn get_tunnels(&self, name: &str) -> TunnelSet {
        let entries = self.lock_entries();
        (entries.get(name).map(|entry| entry.tunnels.clone())).unwrap_or_default()
    }

    /// Calls `function` under the lock, if the member `name` accepts the agent `agent_id`.
    fn map_agent<T>(
        &self,
        name: &str,
        agent_id: &str,
        function: impl FnOnce(&MemberEntry) -> T,
    ) -> Option<T> {
        (self.lock_entries().get(name))
            .filter(|entry| entry.cluster.agent_id.as_deref() == Some(agent_id))
            .map(function)
    }

    /// `None` unless the member `name` accepts the agent `agent_id`.
    pub(crate) fn reserve_tunnel(
        &self,
        name: &str,
        agent_id: &str,
        kind: TunnelKind,
    ) -> Option<TunnelReservation> {
        self.map_agent(name, agent_id, |entry| entry.tunnels.reserve_tunnel(kind))
    }

    /// Returns whether the member `name` accepts the agent `agent_id` within `timeout`. A new
    /// Cluster or a new leader's cache can be that late.
    pub(crate) async fn wait_for_agent(
        &self,
        name: &str,
        agent_id: &str,
        timeout: Duration,
    ) -> bool {
        let wait = async {
            loop {
                let change = self.agent_changed.notified();
                if self.map_agent(name, agent_id, |_| ()).is_some() {
                    return;
                }
                change.await;
            }
        };
        tokio::time::timeout(timeout, wait).await.is_ok()
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::api::gateway::REGISTRATION_ANNOTATION;

    fn build_cluster(patch: &Value) -> Arc<Cluster> {
        let mut object = json!({
            "metadata": {"name": "edge", "uid": "u1", "annotations": {REGISTRATION_ANNOTATION: "r1"}},
            "spec": {"syncMode": "Pull"},
        });
        json_patch::merge(&mut object, patch);
        Arc::new(Cluster::from_object(&object).unwrap())
    }

    #[test]
    fn id_lookup_has_no_result_until_directory_is_complete() {
        let directory = MemberDirectory::default();
        directory.set_member(&build_cluster(&json!({"spec": {"id": "edge-uid"}})), None);
        assert_eq!(directory.list_names_with_id("eu-uid"), None);
        directory.mark_complete();
        let names = ["eu-uid", "edge-uid"].map(|id| directory.list_names_with_id(id).unwrap());
        assert_eq!(names, [vec![], vec!["edge".to_owned()]]);
    }

    #[tokio::test(start_paused = true)]
    async fn tunnel_is_revoked_only_by_a_change_of_agent() {
        for (patch, is_revoked) in [
            (json!({"metadata": {"labels": {"region": "eu"}}}), false),
            (json!({"metadata": {"uid": "u2"}}), true),
            (
                json!({"metadata": {"annotations": {REGISTRATION_ANNOTATION: "r2"}}}),
                true,
            ),
            (
                json!({"metadata": {"deletionTimestamp": "2027-01-01T00:00:00Z"}}),
                true,
            ),
            (json!({"spec": {"syncMode": "Push"}}), true),
        ] {
            let directory = MemberDirectory::default();
            directory.set_member(&build_cluster(&json!({})), None);
            assert!(
                directory
                    .reserve_tunnel("other", "u1/r1", TunnelKind::Primary)
                    .is_none()
            );
            let reservation = directory
                .reserve_tunnel("edge", "u1/r1", TunnelKind::Primary)
                .unwrap();
            directory.set_member(&build_cluster(&patch), None);
            let (socket, _agent) = tokio::io::duplex(1024);
            let cause = reservation.run_tunnel(socket).await.to_string();
            assert_eq!(cause.contains("revoked"), is_revoked, "{patch}");
            let is_accepted = directory.wait_for_agent("edge", "u1/r1", Duration::from_secs(1));
            assert_eq!(is_accepted.await, !is_revoked, "{patch}");
        }
    }
}
