//! Orders the objects of an application on one member: Namespaces and CRDs, then pre-hooks, then
//! the other objects, then post-hooks.
//!
//! A step follows only from the work and the member's objects. Progress is written to the release
//! record before the next step relies on it, so a restarted hub repeats no hook.

mod deletion;
mod progress;
mod step;
#[cfg(test)]
mod tests;

use std::sync::Arc;

use self::progress::{ReleaseOperation, ReleasePhase, ReleaseProgress};
pub(crate) use self::step::ReleaseStep;
use self::step::{ItemAction, ItemReport};
use super::action::JOB_MISSING_MESSAGE;
use super::{DesiredState, LiveObject, ManifestSource, ObjectSyncStatus, Work, WorkItem};
use crate::api;
use crate::api::application::is_application_key;
use crate::api::binding::SyncState;
use crate::api::health::{ObservedStatus, ResourceHealth};
use crate::api::object::{ObjectKey, compute_digest};
use crate::propagation::interpreter::{InterpreterRegistry, is_data_bearing_kind};
use crate::propagation::plan::{
    HookSettings, ReleaseRecord, build_role_key, get_bound_role, is_job,
};

/// The previous revision of a release whose objects exist without a record.
const UNKNOWN_REVISION: &str = "unknown";

/// What the member controller has cached of one object.
#[derive(Clone, Copy, Default)]
pub(crate) struct CachedObject<'a> {
    /// `None` if the object is missing, lacks this hub's label, or is not listed yet.
    pub(crate) live: Option<&'a LiveObject>,
    /// Whether the initial list of the object's kind has completed, or the member does not serve it.
    pub(crate) is_listed: bool,
    /// The status of the object in the current step.
    pub(crate) status: Option<&'a ObjectSyncStatus>,
}

impl CachedObject<'_> {
    fn has_hash(&self, hash: &str) -> bool {
        (self.live).is_some_and(|live| *live.ownership.manifest_hash == *hash)
    }

    /// Whether this is a hook with a ready pod. One that cannot start must not block its correction.
    fn is_running_hook(&self) -> bool {
        let is_running = |observed: &ObservedStatus| {
            let status = observed.status.as_ref().unwrap_or(&serde_json::Value::Null);
            !observed.is_finished
                && (status["ready"].as_i64() > Some(0)
                    || (status["phase"] == "Running" && observed.health == ResourceHealth::Healthy))
        };
        self.live.is_some_and(|live| {
            // Only the hash of a hook names an event.
            is_runnable(&live.key)
                && live.ownership.manifest_hash.contains('.')
                && live.observed_status.as_deref().is_some_and(is_running)
        })
    }
}

#[derive(Clone, Copy, PartialEq)]
enum ItemRole {
    /// A Namespace or a CRD.
    Definition,
    Hook(HookSettings),
    Resource,
    Record,
    /// An item without a manifest.
    Removal,
}

/// The work of an application on one member.
pub(crate) struct Release {
    /// The work as the hub dispatched it.
    pub(crate) work: Arc<Work>,
    /// The applications that must be healthy before a revision starts.
    pub(crate) dependencies: Vec<ObjectKey>,
    revision: String,
    roles: Vec<ItemRole>,
    /// `None` if the application is suspended or being removed.
    record_index: Option<usize>,
    /// For an Application, the index of each RoleBinding and the Role that it binds.
    role_bindings: Vec<(usize, ObjectKey)>,
    /// Whether the work deletes the release, with hooks.
    is_deletion: bool,
    is_adopted: bool,
}

/// The item of `work` that applies the release record, and its index.
pub(crate) fn find_record_item(work: &Work) -> Option<(usize, &WorkItem)> {
    (work.items.iter().enumerate()).rfind(|(_, item)| {
        item.is_apply() && ReleaseRecord::is_record_key(&work.template, &item.key)
    })
}

/// Identifies the manifests of `work`. It is derived from their keyed hashes.
pub(crate) fn compute_release_revision(work: &Work) -> String {
    let manifests = work.items.iter().filter_map(WorkItem::get_manifest);
    let mut hashes: Vec<&str> = manifests.map(|manifest| &*manifest.hash).collect();
    hashes.sort_unstable();
    compute_digest(hashes.join(" "))
}

fn list_role_bindings(work: &Work) -> Vec<(usize, ObjectKey)> {
    let namespace = work.template.namespace();
    let find_role = |item: &WorkItem| {
        let manifest = item
            .get_manifest()
            .filter(|_| item.key.kind() == "RoleBinding")?;
        let object = manifest.rendered.parse_object();
        Some(build_role_key(namespace, get_bound_role(&object)?))
    };
    let items = work
        .items
        .iter()
        .enumerate()
        .filter(|_| !namespace.is_empty());
    items
        .filter_map(|(index, item)| Some((index, find_role(item)?)))
        .collect()
}

impl Release {
    /// `work` must be that of an application, for the member named `cluster`.
    pub(crate) fn new(work: Arc<Work>, cluster: &str) -> Self {
        let deletion_work = deletion::build_deletion_work(&work);
        let is_deletion = deletion_work.is_some();
        let work = deletion_work.map_or(work, Arc::new);
        let record_item = find_record_item(&work);
        let record_index = record_item.map(|(index, _)| index);
        let mut dependencies = Vec::new();
        let mut is_adopted = false;
        if let Some(DesiredState::Apply {
            manifest,
            prerequisites,
            ..
        }) = record_item.map(|(_, item)| &item.desired_state)
        {
            dependencies.extend(
                prerequisites
                    .iter()
                    .filter(|key| is_application_key(key))
                    .cloned(),
            );
            is_adopted = ReleaseRecord::from_manifest(&manifest.rendered).is_adopted_on(cluster);
        }
        let get_role = |(index, item): (usize, &WorkItem)| match item.get_manifest() {
            None => ItemRole::Removal,
            Some(_) if Some(index) == record_index => ItemRole::Record,
            Some(_) if api::CRD.matches_key(&item.key) || api::NAMESPACE.matches_key(&item.key) => {
                ItemRole::Definition
            }
            Some(manifest) => (manifest.rendered.hook).map_or(ItemRole::Resource, ItemRole::Hook),
        };
        Self {
            revision: compute_release_revision(&work),
            roles: work.items.iter().enumerate().map(get_role).collect(),
            record_index,
            role_bindings: list_role_bindings(&work),
            dependencies,
            is_adopted,
            is_deletion,
            work,
        }
    }

    /// Decides the current step. `objects` has one entry for each work item.
    pub(crate) fn decide_step(
        &self,
        objects: &[CachedObject<'_>],
        unhealthy_dependency: Option<&ObjectKey>,
    ) -> ReleaseStep {
        let Some(record_index) = self.record_index else {
            return self.build_inactive_step();
        };
        let mut builder = StepBuilder::new(self, objects, record_index);
        let record = &objects[record_index];
        let stored = (record.live)
            .and_then(|live| ReleaseProgress::from_annotation(&live.ownership.manifest_hash));
        if let Some((live, stored)) = record.live.zip(stored.as_ref()) {
            builder.operation_id = compute_digest(format!("{} {}", live.uid, stored.serial));
        }
        let desired = match &stored {
            _ if self.is_deletion => builder.advance_deletion(stored.as_ref(), record_index),
            Some(stored) if stored.revision == self.revision => {
                Some(builder.advance_revision(stored))
            }
            None if objects.iter().any(|object| !object.is_listed) => None,
            _ => builder.start_revision(stored.as_ref(), unhealthy_dependency),
        };
        if let Some(desired) = desired {
            let hash = desired.to_string();
            let binding_version = &self.work.binding_version;
            let is_stored = (record.live)
                .is_some_and(|live| live.ownership.is_applied_from(&hash, binding_version));
            // A deleted record is not restored as drift, so that the hooks run again.
            builder.step.items[record_index] = if is_stored {
                (ItemAction::Suspend, ItemReport::Complete)
            } else {
                (ItemAction::ApplyWithHash(hash), ItemReport::Observed)
            };
        }
        builder.suspend_unverified_role_bindings();
        builder.suspend_deletions_of_running_hooks();
        builder.step
    }

    /// While the objects are suspended, the replacement of a removed one may not exist.
    fn build_inactive_step(&self) -> ReleaseStep {
        let items = &self.work.items;
        let is_suspended = (items.iter()).any(|item| item.desired_state == DesiredState::Suspend);
        let decide_item = |item: &WorkItem| match item.desired_state {
            DesiredState::Delete if is_suspended => (ItemAction::Suspend, ItemReport::Observed),
            _ => (ItemAction::Original, ItemReport::Observed),
        };
        ReleaseStep {
            items: items.iter().map(decide_item).collect(),
            blocker: (SyncState::Pending, String::new()),
        }
    }

    /// Whether every object is applied and healthy, according to the reported `statuses`.
    pub(crate) fn is_healthy(
        &self,
        statuses: &[(ObjectKey, ObjectSyncStatus)],
        interpreters: &InterpreterRegistry,
    ) -> bool {
        let is_item_healthy = |(item, (_, status)): (&WorkItem, &(_, ObjectSyncStatus))| {
            let is_healthy = match &status.observed_status {
                Some(observed) => {
                    observed.health == ResourceHealth::Healthy
                        && observed.is_generation_observed
                        && (observed.is_finished || !is_job(&item.key))
                }
                None => !interpreters.has_status(&item.api_version, item.key.kind()),
            };
            !item.is_apply() || (status.state.is_applied() && is_healthy)
        };
        self.record_index.is_some()
            && !self.is_deletion
            && self.work.items.iter().zip(statuses).all(is_item_healthy)
    }

    fn iter_indices(&self, role: ItemRole) -> impl Iterator<Item = usize> {
        (0..self.roles.len()).filter(move |index| self.roles[*index] == role)
    }

    /// The hooks of `event` with their item indices, in the order in which they run.
    fn list_hooks(&self, event: &str) -> Vec<(usize, HookSettings)> {
        let get_hook = |(index, role): (usize, &ItemRole)| match role {
            ItemRole::Hook(settings) if settings.has_event(event) => Some((index, *settings)),
            _ => None,
        };
        let mut hooks: Vec<_> = self.roles.iter().enumerate().filter_map(get_hook).collect();
        // The sort is stable, so hooks with one name keep Helm's order of kinds.
        hooks
            .sort_by_key(|(index, settings)| (settings.weight, self.work.items[*index].key.name()));
        hooks
    }
}

enum HookResult {
    Pending,
    Succeeded,
    Failed(String),
}

struct StepBuilder<'a> {
    release: &'a Release,
    objects: &'a [CachedObject<'a>],
    /// Distinguishes the stored operation from every earlier one, even of the same revision.
    operation_id: String,
    step: ReleaseStep,
}

impl<'a> StepBuilder<'a> {
    /// Begins with a step that changes no object, but still corrects the drift of current ones.
    fn new(release: &'a Release, objects: &'a [CachedObject<'a>], record_index: usize) -> Self {
        let decide_item = |(index, item): (usize, &WorkItem)| {
            let is_original = match (&item.desired_state, release.roles[index]) {
                (DesiredState::Delete, _) | (_, ItemRole::Hook(_)) => false,
                (DesiredState::Apply { manifest, .. }, _) => {
                    index != record_index && objects[index].has_hash(&manifest.hash)
                }
                _ => true,
            };
            if is_original {
                (ItemAction::Original, ItemReport::Observed)
            } else {
                (ItemAction::Suspend, ItemReport::Blocked)
            }
        };
        let items = release.work.items.iter().enumerate().map(decide_item);
        Self {
            release,
            objects,
            operation_id: String::new(),
            step: ReleaseStep {
                items: items.collect(),
                blocker: (SyncState::Pending, String::new()),
            },
        }
    }

    fn get_key(&self, index: usize) -> &'a ObjectKey {
        &self.release.work.items[index].key
    }

    /// The hash annotation of a hook object, which identifies the run that created it.
    fn format_hook_hash(&self, index: usize, event: &str) -> String {
        let manifest = self.release.work.items[index].get_manifest();
        let hash = manifest.map_or("", |manifest| &manifest.hash);
        format!("{}.{event}.{hash}", self.operation_id)
    }

    fn set_waiting(&mut self, cause: std::fmt::Arguments<'_>) {
        self.step.blocker = (SyncState::Pending, format!("waiting for {cause}"));
    }

    /// The member may have a Role of the same name that exceeds `admin`, so a RoleBinding is
    /// written only once this application has written its Role.
    fn suspend_unverified_role_bindings(&mut self) {
        let binding_version = &self.release.work.binding_version;
        let release = self.release;
        for (index, role_key) in &release.role_bindings {
            let index = *index;
            let role_index = release
                .work
                .items
                .iter()
                .position(|item| item.key == *role_key);
            let role = role_index.and_then(|role_index| self.objects[role_index].live);
            if !role.is_some_and(|role| role.ownership.is_covered_by(binding_version))
                && matches!(
                    self.step.items[index].0,
                    ItemAction::Original | ItemAction::ApplyWithHash(_)
                )
            {
                self.step.items[index] = (ItemAction::Suspend, ItemReport::Blocked);
                if self.step.blocker.0 == SyncState::Pending {
                    self.set_waiting(format_args!("{role_key}"));
                }
            }
        }
    }

    fn set_waiting_for_hook(&mut self, index: usize) {
        let key = self.get_key(index);
        self.set_waiting(format_args!(
            "the hook {key} of an earlier revision to finish; to cancel it, delete it on the member"
        ));
    }

    /// An interrupted hook, such as a schema migration, can leave its data half changed.
    fn suspend_deletions_of_running_hooks(&mut self) {
        let release = self.release;
        for (index, item) in release.work.items.iter().enumerate() {
            let is_deleted = match self.step.items[index].0 {
                ItemAction::Delete => true,
                ItemAction::Original => item.desired_state == DesiredState::Delete,
                _ => false,
            };
            if is_deleted && !release.is_deletion && self.objects[index].is_running_hook() {
                self.step.items[index] = (ItemAction::Suspend, ItemReport::Blocked);
                self.set_waiting_for_hook(index);
            }
        }
    }

    fn admit_items(&mut self, role: ItemRole) {
        for index in self.release.iter_indices(role) {
            self.step.items[index] = (ItemAction::Original, ItemReport::Observed);
        }
    }

    /// The first object with `role` that is not applied. A CRD must also be established.
    fn find_unapplied_object(&self, role: ItemRole) -> Option<&'a ObjectKey> {
        let is_applied = |index: usize| {
            let object = &self.objects[index];
            let item = &self.release.work.items[index];
            let observed = object.live.and_then(|live| live.observed_status.as_ref());
            let is_established = !api::CRD.matches_key(&item.key)
                || observed.is_some_and(|observed| observed.health == ResourceHealth::Healthy);
            let is_current =
                (item.get_manifest()).is_some_and(|manifest| object.has_hash(&manifest.hash));
            // An unmanaged Namespace and an expired Job are not in the cache.
            (is_current && is_established)
                || object.status.is_some_and(|status| {
                    status.state == SyncState::Existing
                        || (object.live.is_none() && status.state == SyncState::Finished)
                        || status.message == JOB_MISSING_MESSAGE
                })
        };
        let index = self
            .release
            .iter_indices(role)
            .find(|index| !is_applied(*index))?;
        Some(self.get_key(index))
    }

    /// The first progress of this revision. `None` while it cannot start.
    fn start_revision(
        &mut self,
        stored: Option<&ReleaseProgress>,
        unhealthy_dependency: Option<&ObjectKey>,
    ) -> Option<ReleaseProgress> {
        let release = self.release;
        let has_resources = || {
            (release.iter_indices(ItemRole::Resource))
                .any(|index| self.objects[index].live.is_some())
        };
        let previous_revision = match stored {
            Some(stored) => stored.get_applied_revision(),
            None if release.is_adopted || has_resources() => UNKNOWN_REVISION,
            None => "",
        };
        let is_pinned = release.work.write_guard.source == ManifestSource::PinnedRevision;
        let operation = match stored {
            _ if previous_revision.is_empty() => ReleaseOperation::Install,
            Some(stored) if is_pinned && stored.previous_revision == release.revision => {
                ReleaseOperation::Rollback
            }
            _ => ReleaseOperation::Upgrade,
        };
        // After a failed pre-hook, the member still has the objects of the previous revision.
        let is_unchanged = previous_revision == release.revision;
        if let Some(dependency) = unhealthy_dependency
            && !is_unchanged
            && operation != ReleaseOperation::Rollback
        {
            self.set_waiting(format_args!("{dependency} to be healthy"));
            return None;
        }
        // A hook that is renamed in each revision would otherwise run beside its predecessor.
        if let Some(index) = self.objects.iter().position(CachedObject::is_running_hook)
            && !is_unchanged
            && operation != ReleaseOperation::Rollback
        {
            self.set_waiting_for_hook(index);
            return None;
        }
        self.admit_items(ItemRole::Definition);
        if let Some(key) = self.find_unapplied_object(ItemRole::Definition) {
            self.set_waiting(format_args!("{key}"));
            return None;
        }
        let mut progress = ReleaseProgress {
            revision: release.revision.clone(),
            operation,
            phase: ReleasePhase::PreHooks,
            hook_count: 0,
            has_failed: false,
            previous_revision: previous_revision.to_owned(),
            serial: stored.map_or(0, |stored| stored.serial + 1),
        };
        if is_unchanged || (stored.is_none() && release.is_adopted) {
            progress.phase = ReleasePhase::Complete;
        } else if release
            .list_hooks(&progress.format_event(progress.phase))
            .is_empty()
        {
            progress = self.complete_phase(progress);
        }
        Some(progress)
    }

    fn complete_phase(&self, progress: ReleaseProgress) -> ReleaseProgress {
        let release = self.release;
        // `Complete` implies that each Job was created, so that an expired one does not run again.
        let needs_post_phase = || {
            release.is_deletion
                || !(release.list_hooks(&progress.format_event(ReleasePhase::PostHooks))).is_empty()
                || (release.iter_indices(ItemRole::Resource))
                    .any(|index| is_job(self.get_key(index)))
        };
        let phase = match progress.phase {
            ReleasePhase::PreHooks if needs_post_phase() => ReleasePhase::PostHooks,
            _ => ReleasePhase::Complete,
        };
        ReleaseProgress {
            phase,
            hook_count: 0,
            ..progress
        }
    }

    /// Admits the objects that `stored` allows, and returns the progress to store next.
    fn advance_revision(&mut self, stored: &ReleaseProgress) -> ReleaseProgress {
        self.admit_items(ItemRole::Definition);
        for phase in [ReleasePhase::PreHooks, ReleasePhase::PostHooks] {
            if phase < stored.phase {
                let event = stored.format_event(phase);
                self.delete_succeeded_hooks(&self.release.list_hooks(&event), &event);
            }
        }
        if stored.phase == ReleasePhase::PreHooks {
            return self.run_hooks(stored);
        }
        self.admit_items(ItemRole::Resource);
        self.admit_items(ItemRole::Removal);
        if stored.phase == ReleasePhase::Complete {
            self.mark_items_complete();
        } else if !stored.has_failed
            && let Some(key) = self.find_unapplied_object(ItemRole::Resource)
        {
            self.set_waiting(format_args!("{key}"));
        } else {
            return self.run_hooks(stored);
        }
        stored.clone()
    }

    fn mark_items_complete(&mut self) {
        for (index, role) in self.release.roles.iter().enumerate() {
            let is_expired_job = is_job(self.get_key(index)) && self.objects[index].live.is_none();
            match role {
                ItemRole::Hook(_) => self.step.items[index].1 = ItemReport::Complete,
                ItemRole::Resource if is_expired_job => {
                    self.step.items[index] = (ItemAction::Suspend, ItemReport::Complete);
                }
                _ => {}
            }
        }
    }

    fn delete_succeeded_hooks(&mut self, hooks: &[(usize, HookSettings)], event: &str) {
        for (index, settings) in hooks {
            if settings.is_deleted_on_success {
                self.delete_hook(*index, event);
            }
        }
    }

    /// Deletes the hook's object if this revision created it for `event`.
    fn delete_hook(&mut self, index: usize, event: &str) {
        if self.objects[index].has_hash(&self.format_hook_hash(index, event))
            && !is_data_bearing_kind(self.get_key(index).group_kind())
        {
            self.step.items[index].0 = ItemAction::Delete;
        }
    }

    /// Runs the next hook of the current phase, and returns the progress to store next.
    fn run_hooks(&mut self, stored: &ReleaseProgress) -> ReleaseProgress {
        let event = stored.format_event(stored.phase);
        let hooks = self.release.list_hooks(&event);
        let mut progress = stored.clone();
        for (position, (index, settings)) in hooks.iter().enumerate().skip(stored.hook_count) {
            let key = self.get_key(*index);
            let describe_failure = |cause: &str| {
                (
                    SyncState::Failed,
                    format!("the {event}{}{cause}", format_hook_failure(key)),
                )
            };
            if stored.has_failed {
                self.step.blocker = describe_failure("");
                self.delete_hook(*index, &event);
                self.delete_succeeded_hooks(&hooks[..position], &event);
                return progress;
            }
            self.set_waiting(format_args!("the {event} hook {key}"));
            match self.run_hook(*index, &event) {
                HookResult::Pending => return progress,
                HookResult::Failed(cause) => {
                    self.step.blocker = describe_failure(&cause);
                    if settings.is_deleted_on_failure {
                        progress.hook_count = position;
                        progress.has_failed = true;
                    }
                    return progress;
                }
                // Only a hook that runs has a result that its object may not retain.
                HookResult::Succeeded if is_runnable(key) && position + 1 < hooks.len() => {
                    progress.hook_count = position + 1;
                    return progress;
                }
                HookResult::Succeeded => {}
            }
        }
        self.complete_phase(progress)
    }

    fn run_hook(&mut self, index: usize, event: &str) -> HookResult {
        let key = self.get_key(index);
        let object = &self.objects[index];
        let hash = self.format_hook_hash(index, event);
        let is_current = object.has_hash(&hash);
        let binding_version = &self.release.work.binding_version;
        let (action, result) = match object.live {
            None if !object.is_listed => (ItemAction::Suspend, HookResult::Pending),
            Some(live) if is_current => (ItemAction::ApplyWithHash(hash), read_hook_result(live)),
            // Helm's default policy, `before-hook-creation`.
            Some(live)
                if live.ownership.is_covered_by(binding_version)
                    && !is_data_bearing_kind(key.group_kind()) =>
            {
                (ItemAction::Delete, HookResult::Pending)
            }
            // An update would report the earlier run's result as this one's.
            Some(_) if is_runnable(key) => {
                self.step.blocker.1 += ", which another binding created: delete it on the member";
                (ItemAction::Suspend, HookResult::Pending)
            }
            _ => (ItemAction::ApplyWithHash(hash), HookResult::Pending),
        };
        self.step.items[index].0 = action;
        result
    }
}

fn format_hook_failure(key: &ObjectKey) -> String {
    format!(" hook {key} failed")
}

/// Whether `status` says that `item` is a hook that has failed, which no wait can change.
pub(crate) fn is_hook_failure(item: &WorkItem, status: &ObjectSyncStatus) -> bool {
    status.state == SyncState::Failed && status.message.contains(&format_hook_failure(&item.key))
}

/// Whether a hook with `key` must run to completion. Any other has succeeded once it exists.
pub(super) fn is_runnable(key: &ObjectKey) -> bool {
    is_job(key) || api::POD.matches_key(key)
}

fn read_hook_result(live: &LiveObject) -> HookResult {
    if !is_runnable(&live.key) {
        return HookResult::Succeeded;
    }
    let Some(observed) = &live.observed_status else {
        return HookResult::Pending;
    };
    let status = observed.status.as_ref().unwrap_or(&serde_json::Value::Null);
    match status["phase"].as_str() {
        Some("Succeeded") => HookResult::Succeeded,
        Some("Failed") => HookResult::Failed(String::new()),
        _ if !observed.is_finished => HookResult::Pending,
        _ if observed.health == ResourceHealth::Healthy => HookResult::Succeeded,
        _ => {
            let reason = status["failure"]["reason"].as_str();
            HookResult::Failed(
                reason
                    .map(|reason| format!(": {reason}"))
                    .unwrap_or_default(),
            )
        }
    }
}
