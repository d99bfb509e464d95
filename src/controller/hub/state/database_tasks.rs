//! What a database needs from the hub besides its manifests: the catalog of objects that it reads,
//! a finalizer, a secret record per member, and the cleanup of its PVCs.

use std::collections::{HashMap, HashSet};
use std::time::Duration;

use serde_json::Value;
use tokio::time::Instant;

use super::cache::HubCache;
use super::clusters::ClusterController;
use super::effect::{EffectQueue, HubEffect};
use super::input_tracker::InputTracker;
use super::template_store::{ChangeScope, TemplateStore};
use crate::api;
use crate::api::binding::RemovalAction;
use crate::api::object::{ObjectKey, escape_control_chars};
use crate::database::render::cross_cluster::SHARED_RECORD;
use crate::database::render::labels::FINALIZER;
use crate::database::render::{DatabaseCatalog, MemberSecretRecord};
use crate::propagation::plan::{
    CleanupResult, DatabaseTask, PlanContext, PropagationPlan, ResourceTemplate,
};
use crate::runtime::client::{Error, compute_backoff};
use crate::runtime::queue::{DelayingQueue, QueuePriority};

const MAX_TASK_BACKOFF: Duration = Duration::from_secs(10);

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct DatabaseTaskId {
    pub(crate) database: ObjectKey,
    /// The object that the task writes: the database, or a member's secret record. Each has one
    /// task at a time.
    pub(crate) target: ObjectKey,
}

/// The new finalizers of a database.
pub(crate) struct FinalizerPatch {
    pub(crate) resource_version: u64,
    pub(crate) finalizers: Vec<Value>,
}

/// A [`DatabaseTask`] for one member, with the cached state that it needs.
pub(crate) struct MemberTask {
    pub(crate) cluster: String,
    pub(crate) task: DatabaseTask,
    pub(crate) record: Option<MemberSecretRecord>,
    /// The resource version of the record's Secret, if that exists.
    pub(crate) secret_version: Option<u64>,
}

#[expect(
    clippy::large_enum_variant,
    reason = "`HubEffect` boxes the whole request"
)]
pub(crate) enum DatabaseRequest {
    AddFinalizer(FinalizerPatch),
    /// Deletes the secret records of the database with `uid` first.
    RemoveFinalizer {
        uid: String,
        patch: FinalizerPatch,
    },
    RunMemberTask(MemberTask),
}

#[derive(Debug)]
pub(crate) enum DatabaseTaskError {
    /// A conflict, or the member has no client yet. It is retried without being reported.
    Transient,
    /// It is logged, and shown in the database's status.
    Reportable(String),
}

impl From<Error> for DatabaseTaskError {
    fn from(error: Error) -> Self {
        if error.is_conflict() {
            Self::Transient
        } else {
            Self::Reportable(error.to_string())
        }
    }
}

/// Only a cleanup has a result. The watch of the target delivers the outcome of every other task.
pub(crate) type DatabaseTaskResult = Result<Option<CleanupResult>, DatabaseTaskError>;

#[derive(Default)]
pub(crate) struct DatabaseTaskTracker {
    /// Targets whose task is running, is in backoff, or has succeeded without the watch delivering
    /// the write yet.
    locked_targets: HashSet<ObjectKey>,
    failure_counts: HashMap<ObjectKey, u32>,
    failed_tasks: DelayingQueue<DatabaseTaskId>,
}

/// The catalog.
impl DatabaseTaskTracker {
    /// Updates the catalog after the template `key` was created, edited or deleted.
    pub(crate) fn handle_template_change(&mut self, key: &ObjectKey, cache: &mut HubCache) {
        if !DatabaseCatalog::accepts_key(key) {
            return;
        }
        match cache.templates.get_first_view(key) {
            Some(template) => cache.context.catalog.insert(key, template.json()),
            None => cache.context.catalog.remove(key),
        }
        self.locked_targets.remove(key);
        self.failure_counts.remove(key);
        cache.context.database_errors.remove(key);
    }

    /// Drops the results of the tasks of `target`, which no plan reads any longer.
    pub(crate) fn remove_results(&mut self, target: &ObjectKey, context: &mut PlanContext) {
        self.failure_counts.remove(target);
        context.cleanup_results.remove(target);
        context.database_errors.remove(target);
    }
}

/// Tasks.
impl DatabaseTaskTracker {
    /// Starts the tasks of `plan`, whose binding is stored. Ignores templates of other kinds.
    pub(crate) fn start_plan_tasks(
        &mut self,
        key: &ObjectKey,
        plan: &PropagationPlan,
        cache: &HubCache,
        clusters: &ClusterController,
        effects: &mut EffectQueue,
    ) {
        let Some(database) = get_database(key, &cache.templates) else {
            return;
        };
        let mut removals = plan.binding.iter().flat_map(|spec| &spec.pending_removals);
        let is_terminated = plan.expansion.database.termination_policy.is_some()
            && removals.all(|removal| removal.decision.action == RemovalAction::Keep);
        if is_terminated || (plan.binding.is_none() && database.is_deleting) {
            return self.remove_finalizer(key, &cache.templates, effects);
        }
        let mut patch = read_finalizers(database);
        if plan.binding.is_some()
            && !database.is_deleting
            && !patch.finalizers.contains(&FINALIZER.into())
        {
            patch.finalizers.push(FINALIZER.into());
            return self.start_task(
                key,
                key.clone(),
                DatabaseRequest::AddFinalizer(patch),
                effects,
            );
        }
        for (cluster, task) in &plan.expansion.database.tasks {
            if cluster == SHARED_RECORD || clusters.get_member_name(cluster).is_some() {
                self.start_member_task(key, cluster, task, cache, effects);
            }
        }
    }

    /// Completes the deletion of the database `key` and its secret records, without changing any
    /// member object.
    pub(crate) fn remove_finalizer(
        &mut self,
        key: &ObjectKey,
        templates: &TemplateStore,
        effects: &mut EffectQueue,
    ) {
        let Some(database) = get_database(key, templates).filter(|database| database.is_deleting)
        else {
            return;
        };
        let mut patch = read_finalizers(database);
        if patch
            .finalizers
            .extract_if(.., |name| name == FINALIZER)
            .count()
            > 0
        {
            let request = DatabaseRequest::RemoveFinalizer {
                uid: database.uid.clone(),
                patch,
            };
            self.start_task(key, key.clone(), request, effects);
        }
    }

    fn start_member_task(
        &mut self,
        database: &ObjectKey,
        cluster: &str,
        task: &DatabaseTask,
        cache: &HubCache,
        effects: &mut EffectQueue,
    ) {
        let target = MemberSecretRecord::build_secret_key(database, cluster);
        // The database is reconciled again when the cluster becomes ready.
        let is_unreachable = cache
            .context
            .get_cluster(cluster)
            .is_none_or(|cluster| cluster.is_not_ready());
        if self.locked_targets.contains(&target)
            || (is_unreachable && !matches!(task, DatabaseTask::Renew(_)))
        {
            return;
        }
        // The plan reports an undecodable record, which must not be overwritten.
        let Ok(record) = cache.context.catalog.get_record(&target) else {
            return;
        };
        let request = DatabaseRequest::RunMemberTask(MemberTask {
            cluster: cluster.to_owned(),
            task: task.clone(),
            record: record.cloned(),
            secret_version: cache
                .templates
                .get_first_view(&target)
                .map(|secret| secret.resource_version),
        });
        self.start_task(database, target, request, effects);
    }

    fn start_task(
        &mut self,
        database: &ObjectKey,
        target: ObjectKey,
        request: DatabaseRequest,
        effects: &mut EffectQueue,
    ) {
        if self.locked_targets.insert(target.clone()) {
            let id = DatabaseTaskId {
                database: database.clone(),
                target,
            };
            effects.push(HubEffect::RunDatabaseTask {
                id,
                request: Box::new(request),
            });
        }
    }

    pub(crate) fn handle_task_completed(
        &mut self,
        id: DatabaseTaskId,
        result: DatabaseTaskResult,
        inputs: &InputTracker,
        cache: &mut HubCache,
        now: Instant,
    ) {
        match result {
            Ok(None) => {}
            Ok(Some(cleanup)) => {
                if inputs.has_readers(&id.target) {
                    cache
                        .context
                        .cleanup_results
                        .insert(id.target.clone(), cleanup);
                }
                self.unlock_target(&id, &mut cache.templates);
            }
            Err(error) => {
                if let DatabaseTaskError::Reportable(cause) = error
                    && cache.context.database_errors.get(&id.target) != Some(&cause)
                {
                    tracing::warn!(
                        database = %id.database,
                        target = %id.target,
                        cause = escape_control_chars(&cause),
                        "database task failed; retrying"
                    );
                    cache
                        .context
                        .database_errors
                        .insert(id.target.clone(), cause);
                    cache.templates.enqueue_template(
                        &id.database,
                        ChangeScope::Content,
                        QueuePriority::Normal,
                    );
                }
                let failure_count = self.failure_counts.entry(id.target.clone()).or_default();
                *failure_count += 1;
                self.failed_tasks
                    .insert(id, now + compute_backoff(*failure_count, MAX_TASK_BACKOFF));
            }
        }
    }

    pub(crate) fn retry_due_tasks(&mut self, templates: &mut TemplateStore, now: Instant) {
        while let Some(id) = self.failed_tasks.pop(now) {
            self.unlock_target(&id, templates);
        }
    }

    pub(crate) fn get_next_deadline(&self) -> Option<Instant> {
        self.failed_tasks.get_next_deadline()
    }

    fn unlock_target(&mut self, id: &DatabaseTaskId, templates: &mut TemplateStore) {
        self.locked_targets.remove(&id.target);
        templates.enqueue_template(&id.database, ChangeScope::Content, QueuePriority::Normal);
    }
}

fn get_database<'a>(key: &ObjectKey, templates: &'a TemplateStore) -> Option<&'a ResourceTemplate> {
    if api::DATABASE.matches_key(key) {
        templates.get_first_view(key)
    } else {
        None
    }
}

fn read_finalizers(database: &ResourceTemplate) -> FinalizerPatch {
    FinalizerPatch {
        resource_version: database.resource_version,
        finalizers: database.parse_object()["metadata"]["finalizers"]
            .as_array()
            .cloned()
            .unwrap_or_default(),
    }
}
