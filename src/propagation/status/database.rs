//! Aggregates the status of a database from its replica groups.

use jiff::Timestamp;
use serde::Deserialize;
use serde_json::{Value, json};

use super::PropagationStatus;
use crate::api;
use crate::api::binding::{ResourceBinding, SyncState};
use crate::api::condition::{
    self, Condition, ConditionStatus, FULLY_APPLIED, MAX_MESSAGE_BYTES, SCHEDULED,
};
use crate::api::health::AggregatedStatusItem;
use crate::api::object::{ObjectExt, truncate_text};
use crate::database::render::TerminationPolicy;
use crate::database::replication;
use crate::propagation::plan::{PlanContext, ResourceTemplate};

const MAX_WARNINGS: usize = 32;

impl PropagationStatus {
    /// Computes the desired status of the database `template`. `None` if it equals the stored
    /// status.
    pub(super) fn compute_database_status(
        &self,
        context: &PlanContext,
        binding: &ResourceBinding,
        template: &ResourceTemplate,
        now: Timestamp,
    ) -> Option<Value> {
        let object = template.parse_object();
        let stored_status = template.parse_status();
        let mut conditions = self
            .compute_binding_status(context, binding, now)
            .conditions;
        let is_fully_applied = [SCHEDULED, FULLY_APPLIED].iter().all(|name| {
            condition::find_condition(&conditions, name).is_some_and(Condition::is_true)
        });
        if template.is_deleting
            && TerminationPolicy::from_database(&object) == TerminationPolicy::DoNotTerminate
        {
            let message =
                "the database keeps running until spec.terminationPolicy allows its deletion";
            conditions.push(Condition::new(
                "Terminating",
                ConditionStatus::False,
                "DoNotTerminate",
                message,
            ));
        }
        condition::set_transition_times(
            &mut conditions,
            &Vec::deserialize(&stored_status["conditions"]).unwrap_or_default(),
            now,
        );

        let mut status =
            replication::aggregate_database_status(&self.collect_replica_groups(context, binding));
        status["conditions"] = json!(conditions);
        let observed_generation = if is_fully_applied {
            Some(object.generation())
        } else {
            stored_status["observedGeneration"].as_i64()
        };
        if let Some(generation) = observed_generation {
            status["observedGeneration"] = generation.into();
        }
        if !self.warnings.is_empty() {
            let warnings = self.warnings.iter().take(MAX_WARNINGS);
            status["warnings"] = warnings
                .map(|warning| truncate_text(&warning.to_string(), MAX_MESSAGE_BYTES))
                .collect();
        }
        (status != stored_status).then_some(status)
    }

    /// One item for each StatefulSet on each member, and an empty one for a member that has none.
    fn collect_replica_groups<'a>(
        &'a self,
        context: &PlanContext,
        binding: &'a ResourceBinding,
    ) -> Vec<AggregatedStatusItem<'a>> {
        let mut status_items = Vec::new();
        for cluster in binding.spec.list_target_clusters() {
            let member_work = self
                .get_by_cluster(cluster)
                .filter(|member_work| member_work.is_cluster_reachable(context));
            let is_applied = member_work
                .and_then(|member_work| member_work.compute_sync_status(context))
                .is_some_and(|sync_status| sync_status.state.is_applied());
            let is_current = is_applied && self.scheduled.is_true();
            let objects = member_work
                .and_then(|member_work| member_work.status.as_ref())
                .into_iter()
                .flat_map(|work_status| &work_status.objects);
            let stateful_sets = objects.filter(|(key, object_status)| {
                api::STATEFUL_SET.matches_key(key) && object_status.state != SyncState::Orphaned
            });
            let mut observed_statuses: Vec<_> = stateful_sets
                .map(|(_, object_status)| object_status.observed_status.as_deref())
                .collect();
            observed_statuses.resize(observed_statuses.len().max(1), None);
            status_items.extend(observed_statuses.into_iter().map(|observed_status| {
                AggregatedStatusItem {
                    cluster,
                    is_current,
                    observed_status,
                }
            }));
        }
        status_items
    }
}
