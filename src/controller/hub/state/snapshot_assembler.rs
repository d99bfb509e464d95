//! Joins the Secrets that store one snapshot or page of a Rollout.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::sync::Arc;

use serde_json::Value;

use crate::api::object::ObjectExt;
use crate::propagation::rollout::{
    RolloutStore, decode_page, decode_snapshot, get_snapshot_id, is_page_id,
};
use crate::runtime::client::WatcherEvent;

#[derive(Default)]
pub(crate) struct SnapshotAssembler {
    /// The Secrets of the snapshots that are not decoded yet, by snapshot ID and then by name.
    pending_chunks: HashMap<String, BTreeMap<String, Value>>,
}

impl SnapshotAssembler {
    pub(crate) fn handle_secret_event(
        &mut self,
        event: WatcherEvent<Value>,
        store: &mut RolloutStore,
    ) {
        match event {
            WatcherEvent::Listed(secrets) => {
                let listed_ids: HashSet<&str> = secrets.iter().map(get_snapshot_id).collect();
                let stored_ids = store.stored_ids().iter();
                let deleted_ids: Vec<String> = stored_ids
                    .filter(|id| !listed_ids.contains(id.as_str()))
                    .cloned()
                    .collect();
                for id in &deleted_ids {
                    store.handle_secret_deleted(id);
                }
                self.pending_chunks.clear();
                for secret in secrets {
                    self.add_chunk(secret, store);
                }
            }
            WatcherEvent::Applied(secret) => self.add_chunk(secret, store),
            WatcherEvent::Deleted(secret) => {
                self.pending_chunks.remove(get_snapshot_id(&secret));
                store.handle_secret_deleted(get_snapshot_id(&secret));
            }
            WatcherEvent::Failed(_) => {}
        }
    }

    fn add_chunk(&mut self, secret: Value, store: &mut RolloutStore) {
        let id = get_snapshot_id(&secret).to_owned();
        let mut chunks = self.pending_chunks.remove(&id).unwrap_or_default();
        if store.stored_ids().contains(&id) {
            return;
        }
        chunks.insert(secret.name().to_owned(), secret);
        let result = if is_page_id(&id) {
            decode_page(chunks.values()).map(|page| store.insert_stored_page(Arc::new(page)))
        } else {
            decode_snapshot(chunks.values())
                .map(|snapshot| store.insert_stored_snapshot(Arc::new(snapshot)))
        };
        if let Err(error) = result {
            if !error.is_incomplete() {
                tracing::warn!(snapshot = id, %error, "cannot decode a rollout snapshot");
                store.record_snapshot_error(&id, error);
            }
            self.pending_chunks.insert(id, chunks);
        }
    }

    /// Evicts what no Rollout references from `store`, along with what an interrupted write left
    /// incomplete. Returns the IDs whose Secrets must be deleted.
    pub(crate) fn evict_unreferenced_secrets(&mut self, store: &mut RolloutStore) -> Vec<String> {
        self.pending_chunks
            .retain(|id, _| !store.stored_ids().contains(id));
        let ids = store.evict_unreferenced_secrets(self.pending_chunks.keys());
        for id in &ids {
            self.pending_chunks.remove(id);
        }
        ids
    }
}
