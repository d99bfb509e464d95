//! Updates the cached live objects from watch events and the results of status hooks.

use std::sync::Arc;

use foldhash::HashSet;
use tokio::time::Instant;

use super::MemberWorker;
use crate::api;
use crate::api::object::{GroupKind, ObjectKey};
use crate::controller::member::object_store::ObjectIndex;
use crate::controller::member::watches::{
    MemberWatchEvent, MemberWatchMessage, MemberWatchState, WatchedObject,
};
use crate::propagation::sync::LiveObject;
use crate::runtime::client::WatcherEvent;

impl MemberWorker {
    pub(super) fn handle_watch_message(&mut self, message: MemberWatchMessage) {
        // A step depends on lists and deletions, which do not always change a status.
        if !matches!(
            message.event,
            MemberWatchEvent::Changed(WatcherEvent::Applied(_))
        ) {
            self.enqueue_releases();
        }
        let Some(watch) = self.watches.get_current_mut(&message) else {
            return;
        };
        let kind = message.key;
        match message.event {
            MemberWatchEvent::Changed(WatcherEvent::Applied(object)) => {
                let resource_version = object.live.resource_version;
                watch.resource_version = watch.resource_version.max(resource_version);
                let index = self.cache_watched_object(object);
                self.resolve_deferred_response(index, resource_version);
            }
            MemberWatchEvent::Changed(WatcherEvent::Deleted(WatchedObject { live, .. })) => {
                watch.resource_version = watch.resource_version.max(live.resource_version);
                self.handle_object_deletion(&live);
            }
            MemberWatchEvent::Changed(WatcherEvent::Listed(objects)) => {
                watch.resource_version = objects
                    .iter()
                    .map(|object| object.live.resource_version)
                    .max()
                    .unwrap_or_default();
                watch.state = watch
                    .resource
                    .clone()
                    .map_or(MemberWatchState::Starting, MemberWatchState::Synced);
                let prefetched_keys = std::mem::take(&mut watch.prefetched_keys);
                self.replace_live_objects(&kind, objects, &prefetched_keys);
            }
            MemberWatchEvent::Changed(WatcherEvent::Failed(error))
                if error.is_not_found() && watch.resource.is_some() =>
            {
                let api_version = watch.api_version.clone();
                self.watches.rediscover_watch(kind, api_version);
            }
            MemberWatchEvent::Changed(WatcherEvent::Failed(error)) => {
                watch.prefetched_keys.clear();
                match watch.state {
                    MemberWatchState::Failed(_) => return,
                    MemberWatchState::Retrying(..) => {}
                    _ if error.is_throttled() => {}
                    _ => self.probe_trigger.notify_one(),
                }
                let threshold = self.context.config.cluster_failure_threshold;
                watch.state = watch.state.apply_failure(error, Instant::now(), threshold);
                if let MemberWatchState::Failed(_) = watch.state {
                    self.invalidate_kind(&kind);
                }
            }
            MemberWatchEvent::Served(Some(resource)) => {
                watch.resource = Some(Arc::new(resource));
                if let MemberWatchState::NotServed = watch.state {
                    self.crd_changed_at = Some(Instant::now());
                    self.probe_trigger.notify_one();
                }
                self.objects.update_kind(&kind, |_| {});
            }
            MemberWatchEvent::Served(None) => {
                if !matches!(watch.state, MemberWatchState::NotServed) {
                    watch.state = MemberWatchState::NotServed;
                    self.handle_unserved_kind(&kind);
                }
            }
        }
    }

    /// Caches the results of status hooks for the objects that have not been applied again since.
    pub(super) fn handle_observed_statuses(&mut self, objects: Vec<LiveObject>) {
        for observed in objects {
            if let Some(index) = self.objects.find_index(&observed.key)
                && let Some(state) = self.objects.get_mut(index)
                && let Some(cached) = &state.live
                && cached.is_same_revision(&observed)
                && (observed.is_finished() || !cached.is_finished())
            {
                let live = LiveObject {
                    observed_status: observed.observed_status,
                    ..cached.clone()
                };
                self.cache_live_object(index, self.context.interners.intern_live_object(live));
            }
        }
    }

    fn handle_object_deletion(&mut self, live: &LiveObject) {
        let Some(index) = self.objects.find_index(&live.key) else {
            return;
        };
        // An earlier event of this batch can show that a Job finished, which its history must record.
        self.update_history(index);
        if let Some(state) = self.objects.get_mut(index)
            && state.live.is_some()
            && state.is_superseded_by(live)
        {
            state.live = None;
            state.reset_backoffs();
            self.objects.mark_dirty(index);
        }
    }

    fn handle_unserved_kind(&mut self, kind: &GroupKind) {
        self.invalidate_kind(kind);
        // The current work items may use another version, which is still served.
        let api_version = self
            .objects
            .iter_by_kind(kind)
            .flat_map(|state| state.desired_objects.iter())
            .map(|desired| &desired.get_item().api_version)
            .min();
        if let Some(api_version) = api_version {
            self.watches.ensure_watch(kind, api_version);
        }
    }

    fn invalidate_kind(&mut self, kind: &GroupKind) {
        self.objects.update_kind(kind, |state| state.live = None);
    }

    fn replace_live_objects(
        &mut self,
        kind: &GroupKind,
        listed_objects: Vec<WatchedObject>,
        prefetched_keys: &HashSet<ObjectKey>,
    ) {
        let listed_keys: HashSet<_> = listed_objects
            .iter()
            .map(|object| &object.live.key)
            .collect();
        self.objects.update_kind(kind, |state| {
            if !listed_keys.contains(&state.key) {
                state.live = None;
            } else if let Some(live) = &mut state.live
                && !prefetched_keys.contains(&state.key)
            {
                // Only a prefetched object can be newer than the list. Any other is replaced, even
                // if the member was restored to an earlier revision.
                live.resource_version = 0;
            }
        });
        for object in listed_objects {
            self.cache_watched_object(object);
        }
    }

    fn cache_watched_object(&mut self, object: WatchedObject) -> ObjectIndex {
        let WatchedObject {
            mut live,
            hook_input,
        } = object;
        let index = self
            .objects
            .find_index(&live.key)
            .unwrap_or_else(|| self.objects.insert_state(live.key.clone()));
        if let Some(input) = hook_input
            && let Some(state) = self.objects.get_mut(index)
            && let Some(client) = &self.client
            && let Some(watch) = self.watches.get(live.key.group_kind())
            && let Some(resource) = &watch.resource
        {
            // The previous result stays valid until the hook has run, unless the manifest changed.
            if let Some(cached) = &state.live
                && cached.is_same_revision(&live)
                && cached.is_finished() == live.is_finished()
            {
                live.observed_status.clone_from(&cached.observed_status);
            }
            self.status_hooks
                .push_input(state.key.clone(), *input, client, resource);
        }
        self.cache_live_object(index, live);
        index
    }

    pub(super) fn cache_live_object(&mut self, index: ObjectIndex, live: LiveObject) {
        let Some(state) = self.objects.get_mut(index) else {
            return;
        };
        if !state.is_superseded_by(&live) {
            return;
        }
        let cached = state.live.as_ref();
        let is_status_changed =
            cached.is_none_or(|cached| cached.observed_status != live.observed_status);
        if is_status_changed {
            self.unreported_templates
                .extend(state.iter_templates().cloned());
        }
        if api::CRD.matches_key(&state.key)
            && (is_status_changed || cached.is_none_or(|cached| cached.ownership != live.ownership))
        {
            self.watches.refresh_discovery();
            self.crd_changed_at = Some(Instant::now());
            self.probe_trigger.notify_one();
        }
        state.set_live_object(live);
        self.objects.mark_dirty(index);
    }
}
