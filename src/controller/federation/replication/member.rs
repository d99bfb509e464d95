//! The writes that carry out a stored topology on one member.

use std::time::Duration;

use serde_json::{Value, json};

use super::observer::{MemberSnapshot, decode_store, limit_duration};
use crate::api::object::ObjectExt;
use crate::api::replication::Topology;
use crate::api::{self, DecodeError};
use crate::database::render::cross_cluster::APPROVED_REVISION;
use crate::federation::replication::{
    MemberObservation, build_store_annotations, is_promotion, is_record_due,
};
use crate::runtime::client::{
    ApiRequest, Client, Error, METADATA_ONLY, build_object_path, ignore_not_found,
};

const CHECKPOINT_TIMEOUT: Duration = Duration::from_secs(60);

pub(super) struct MemberClient<'a> {
    pub(super) client: Client,
    pub(super) namespace: &'a str,
    pub(super) snapshot: &'a MemberSnapshot,
}

impl MemberClient<'_> {
    /// A failure only makes the following restart slower.
    pub(super) async fn run_checkpoint(&self, pod: &str) {
        let command = self
            .snapshot
            .build_exec_command(&["psql", "-Xqc", "CHECKPOINT"]);
        _ = (self
            .client
            .exec_command(self.namespace, pod, &command, CHECKPOINT_TIMEOUT))
        .await;
    }

    /// Patches the annotations of `object` at `path`, unless it has changed since it was read.
    async fn patch_annotations(
        &self,
        path: String,
        object: &Value,
        annotations: Value,
    ) -> Result<(), Error> {
        let version = object.get_metadata_field("resourceVersion");
        let patch = json!({"metadata": {"resourceVersion": version, "annotations": annotations}});
        let request = ApiRequest::merge_patch(path, &patch).with_accept(METADATA_ONLY);
        limit_duration(self.client.send_request(request))
            .await
            .map(drop)
    }

    /// Stores `topology` in Patroni's configuration. Returns whether it was still due.
    pub(super) async fn write_record(
        &self,
        topology: &Topology,
        cluster: &str,
    ) -> Result<bool, Error> {
        let [sync_path, config_path] =
            ["sync", "config"].map(|key| self.snapshot.build_store_path(key));
        // In this order, a promotion after the read of `config` fails the patch of `sync`.
        let sync = limit_duration(self.client.get_object(&*sync_path)).await?;
        let config = limit_duration(self.client.get_object(&*config_path)).await?;
        let (Some(sync), Some(config)) = (sync, config) else {
            return Ok(false);
        };
        let store = decode_store(&config)?;
        let is_promoted = is_promotion(topology, cluster, &store);
        let is_replaced =
            cluster != topology.primary && store.record.is_none() && !store.system_id.is_empty();
        let member = MemberObservation {
            store: Some(store),
            ..self.snapshot.observation.clone()
        };
        if !is_record_due(topology, cluster, &member) {
            return Ok(false);
        }
        if let Some(leader) = member.find_leader().filter(|_| is_promoted) {
            // Patroni keeps no quorum in a standby cluster. Until it has built one, only a pod that
            // has compared itself with this one may be elected.
            let quorum = json!({"leader": leader.name, "sync_standby": null, "quorum": "0"});
            self.patch_annotations(sync_path, &sync, quorum).await?;
        }
        let annotations = build_store_annotations(topology, cluster, &config).map_err(|error| {
            Box::new(DecodeError::new(
                config.to_key(),
                "annotation config",
                &error,
            ))
        })?;
        self.patch_annotations(config_path, &config, annotations)
            .await?;
        // The pods of an independent database do not run the scripts that apply a fence.
        for pod in member.pods.iter().filter(|_| is_replaced) {
            let deletion =
                ApiRequest::delete(build_object_path(api::POD, self.namespace, &pod.name), None);
            ignore_not_found(limit_duration(self.client.send_request(deletion)).await)?;
        }
        Ok(true)
    }

    /// Makes the primary's pods wait for the approval of each later revision. Returns whether the
    /// StatefulSet was changed.
    pub(super) async fn write_update_approval(
        &self,
        is_primary: bool,
        is_approved: bool,
    ) -> Result<bool, Error> {
        let stateful_set = &self.snapshot.stateful_set;
        let current = stateful_set.get_annotation(APPROVED_REVISION);
        let expected = match current {
            _ if !is_primary || !self.snapshot.observation.has_replicated_template => None,
            Some(revision) if !is_approved => Some(revision),
            _ => self.snapshot.get_update_revision(),
        };
        if expected != current {
            let path = build_object_path(api::STATEFUL_SET, self.namespace, stateful_set.name());
            self.patch_annotations(path, stateful_set, json!({APPROVED_REVISION: expected}))
                .await?;
        }
        Ok(expected != current)
    }
}
