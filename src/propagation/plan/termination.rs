//! Plans the deletion of a database. The order on each member is: pods, then PVCs and backups, then
//! Secrets, which are retained if any data is.

use std::collections::{BTreeMap, BTreeSet};

use serde_json::Value;

use super::database::DatabaseTask;
use super::expander::ExpansionPlan;
use super::{PlanContext, PlanGate, PlanInput, PropagationPlan, ResourceTemplate, plan_removal};
use crate::api::binding::{BindingSpec, ObjectRef, RemovalAction, RemovalReason};
use crate::api::condition::{Condition, ScheduledReason};
use crate::api::{self, DecodeError};
use crate::database::render::{MemberSecretRecord, TerminationPolicy, compute_last_applied};

/// The result of a [`DatabaseTask::CleanUp`]. It is not stored, since the task is idempotent.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct CleanupResult {
    /// The [content hash](ResourceTemplate::compute_content_hash) that the task ran for.
    pub(crate) content_hash: String,
    /// Whether a PVC or a backup is retained on the member.
    pub(crate) has_retained_data: bool,
}

/// A database that is being deleted.
pub(crate) struct DatabaseTermination<'a> {
    context: &'a PlanContext,
    database: &'a ResourceTemplate,
    policy: TerminationPolicy,
    content_hash: String,
}

impl<'a> DatabaseTermination<'a> {
    pub(crate) fn new(context: &'a PlanContext, database: &'a ResourceTemplate) -> Self {
        Self {
            context,
            database,
            policy: TerminationPolicy::from_database(&database.parse_object()),
            content_hash: database.compute_content_hash(),
        }
    }

    /// The action for the rendered `object` on `cluster`.
    pub(crate) fn decide_removal_action(&self, cluster: &str, object: &ObjectRef) -> RemovalAction {
        match (
            self.policy.deletes_object(&object.kind, &object.name),
            &*object.kind,
        ) {
            (false, _) => RemovalAction::Keep,
            (true, "Secret") => match self.has_retained_data(cluster) {
                None => RemovalAction::Wait,
                Some(true) => RemovalAction::Keep,
                Some(false) => RemovalAction::Delete,
            },
            (true, _) => RemovalAction::Delete,
        }
    }

    /// `None` until the cleanup task on `cluster` has completed. A preview assumes no retained
    /// data.
    fn has_retained_data(&self, cluster: &str) -> Option<bool> {
        if self.context.is_preview() {
            return Some(false);
        }
        let cleanup_result =
            self.context
                .cleanup_results
                .get(&MemberSecretRecord::build_secret_key(
                    &self.database.key,
                    cluster,
                ));
        cleanup_result
            .filter(|cleanup_result| cleanup_result.content_hash == self.content_hash)
            .map(|cleanup_result| cleanup_result.has_retained_data)
    }

    fn build_cleanup_task(
        &self,
        object: &Value,
        cluster: &str,
    ) -> Result<DatabaseTask, DecodeError> {
        let Self {
            context, database, ..
        } = self;
        let record = context
            .catalog
            .get_record(&MemberSecretRecord::build_secret_key(
                &database.key,
                cluster,
            ))?;
        // A foreign record means that this database never adopted its predecessor's PVCs.
        let is_foreign = record.is_some_and(|record| record.database_uid != database.uid);
        let last_applied = match record {
            Some(record) => record.format_last_applied(&database.key),
            None => {
                let overridden = context.get_cluster(cluster).and_then(|cluster| {
                    context.override_policies.apply_to_cluster(object, cluster)
                });
                compute_last_applied(
                    overridden
                        .as_ref()
                        .map_or(object, |overridden| &overridden.object),
                    &context.catalog,
                )
            }
        };
        let policy = if is_foreign {
            TerminationPolicy::Halt
        } else {
            self.policy
        };
        Ok(DatabaseTask::CleanUp {
            policy,
            last_applied,
            content_hash: self.content_hash.clone(),
        })
    }
}

/// Plans a database that is being deleted. `None` for other templates, and under `DoNotTerminate`.
pub(crate) fn plan_termination(
    gate: &dyn PlanGate,
    context: &PlanContext,
    input: &PlanInput<'_>,
    object: &Value,
) -> Option<PropagationPlan> {
    let template = input.template;
    let termination = (template.is_deleting && api::DATABASE.matches_key(&template.key))
        .then(|| DatabaseTermination::new(context, template));
    let termination = termination
        .filter(|termination| termination.policy != TerminationPolicy::DoNotTerminate)?;
    let build_condition =
        |message: String| Condition::from_scheduled_reason(ScheduledReason::Terminating, &message);
    let mut expansion = ExpansionPlan::default();
    expansion.database.termination_policy = Some(termination.policy);
    let mut scheduled = build_condition(format!(
        "the database is being deleted under {}",
        termination.policy
    ));
    let Some(prior) = input.prior_binding else {
        return Some(PropagationPlan {
            expansion,
            ..PropagationPlan::from_condition(scheduled)
        });
    };

    let mut pending_cleanups = list_terminating_stateful_sets(&prior.spec);
    expansion.input_keys.extend(
        pending_cleanups
            .keys()
            .map(|cluster| MemberSecretRecord::build_secret_key(&template.key, cluster)),
    );
    pending_cleanups.retain(|cluster, _| termination.has_retained_data(cluster).is_none());
    // Every object stays in the binding until the cleanup completes, to retain the removal's
    // record.
    let get_observed_state = |cluster: &str| {
        let mut observed_state = (input.get_observed_state)(cluster);
        observed_state
            .deleted_objects
            .retain(|_| !pending_cleanups.contains_key(cluster));
        observed_state
    };
    let plan = plan_removal(
        gate,
        context,
        prior,
        RemovalReason::Terminated,
        Some(template),
        &get_observed_state,
    );

    let describe_cleanup_error = |cluster: &str, error: &dyn std::fmt::Display| {
        build_condition(format!(
            "the deletion waits for the PVC cleanup on cluster {cluster}: {error}"
        ))
    };
    let remaining_removals = plan
        .binding
        .as_ref()
        .map(list_terminating_stateful_sets)
        .unwrap_or_default();
    for (cluster, stateful_sets) in pending_cleanups
        .iter()
        .filter(|(name, _)| remaining_removals.contains_key(*name) && !plan.is_suspended_on(name))
    {
        if let Some(cleanup_error) =
            context
                .database_errors
                .get(&MemberSecretRecord::build_secret_key(
                    &template.key,
                    cluster,
                ))
        {
            scheduled = describe_cleanup_error(cluster, cleanup_error);
        }
        let deleted_objects = (input.get_observed_state)(cluster).deleted_objects;
        if stateful_sets.iter().all(|stateful_set| {
            deleted_objects.contains(&stateful_set.to_key(template.key.namespace()))
        }) {
            match termination.build_cleanup_task(object, cluster) {
                Ok(task) => expansion.database.tasks.push(((*cluster).to_owned(), task)),
                Err(error) => scheduled = describe_cleanup_error(cluster, &error),
            }
        }
    }
    Some(PropagationPlan {
        expansion,
        scheduled,
        ..plan
    })
}

/// Maps each cluster from which `spec` deletes the database to the StatefulSets still listed there.
fn list_terminating_stateful_sets(spec: &BindingSpec) -> BTreeMap<&str, BTreeSet<&ObjectRef>> {
    let mut stateful_sets_by_cluster: BTreeMap<_, BTreeSet<_>> = BTreeMap::new();
    for removal in &spec.pending_removals {
        if removal.decision.reason == RemovalReason::Terminated
            && matches!(
                removal.decision.action,
                RemovalAction::Delete | RemovalAction::Wait
            )
        {
            for cluster in &removal.clusters {
                let stateful_sets = removal
                    .objects
                    .iter()
                    .filter(|object| object.kind == api::STATEFUL_SET.kind);
                stateful_sets_by_cluster
                    .entry(cluster.as_str())
                    .or_default()
                    .extend(stateful_sets);
            }
        }
    }
    stateful_sets_by_cluster
}
