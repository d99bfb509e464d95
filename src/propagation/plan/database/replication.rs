//! How a ReplicationPolicy changes a database's plan.

#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use serde_json::Value;

use crate::api::binding::{BindingSpec, TargetCluster};
use crate::api::condition::{Condition, ScheduledReason};
use crate::api::object::{ObjectExt, ObjectKey};
use crate::api::replication::ReplicationSpec;
use crate::api::{DATABASE, ValidationErrors};
use crate::database::render::cross_cluster::ReplicationState;
use crate::propagation::plan::schedule::SchedulingOutcome;
use crate::propagation::plan::{PlanContext, SuspendReason};

/// ReplicationPolicies, by key. A clone shares them.
#[derive(Clone, Default)]
pub(crate) struct ReplicationPolicyIndex(Arc<BTreeMap<ObjectKey, PolicyEntry>>);

#[derive(Clone)]
struct PolicyEntry {
    database: ObjectKey,
    spec: Result<ReplicationSpec, ValidationErrors>,
    /// From the status, which only a preview reads.
    primary: Option<String>,
}

impl ReplicationPolicyIndex {
    /// Stores an invalid policy too, so that its database is suspended instead of independent.
    pub(crate) fn insert_policy(&mut self, object: &Value) -> Result<(), ValidationErrors> {
        let name = object["spec"]["database"].as_str().unwrap_or_default();
        let spec = ReplicationSpec::from_object(object);
        let entry = PolicyEntry {
            database: DATABASE.build_key(object.namespace(), name),
            spec: spec.clone(),
            primary: (object["status"]["topology"]["primary"].as_str()).map(str::to_owned),
        };
        Arc::make_mut(&mut self.0).insert(object.to_key(), entry);
        spec.map(drop)
    }

    pub(crate) fn remove_policy(&mut self, key: &ObjectKey) {
        if self.0.contains_key(key) {
            Arc::make_mut(&mut self.0).remove(key);
        }
    }

    /// The valid policies that the hub has not accepted yet, each with its key.
    pub(crate) fn iter_new_policies(&self) -> impl Iterator<Item = (&ObjectKey, &ReplicationSpec)> {
        (self.0.iter().filter(|(_, entry)| entry.primary.is_none()))
            .filter_map(|(key, entry)| Some((key, entry.spec.as_ref().ok()?)))
    }

    /// The key of the database that the policy `key` names.
    pub(crate) fn get_database_key(&self, key: &ObjectKey) -> Option<ObjectKey> {
        self.0.get(key).map(|entry| entry.database.clone())
    }
}

/// Whether the members of a database are one database.
pub(super) enum Replication {
    Independent,
    /// A policy names the database, and the hub has not accepted it.
    Pending(SuspendReason),
    Active(ReplicationState),
}

impl PlanContext {
    fn read_replication_state(&self, database: &ObjectKey) -> Option<ReplicationState> {
        ReplicationState::from_secret(
            &self.get_object(&ReplicationState::build_secret_key(database))?,
        )
    }

    /// `uid` excludes the state of an earlier database of the same name.
    pub(super) fn resolve_replication(
        &self,
        database: &ObjectKey,
        uid: Option<&str>,
    ) -> Replication {
        if let Some(state) = self.read_replication_state(database)
            && uid.is_none_or(|uid| uid == state.database_uid)
        {
            return Replication::Active(state);
        }
        let mut policies = self.replication_policies.0.iter();
        let Some((key, policy)) = policies.find(|(_, policy)| policy.database == *database) else {
            return Replication::Independent;
        };
        match &policy.spec {
            Err(errors) => Replication::Pending(SuspendReason::from_error(format!(
                "{key} is invalid: {errors}"
            ))),
            Ok(spec) if self.is_preview() => Replication::Active(ReplicationState {
                namespace: database.namespace().to_owned(),
                database: database.name().to_owned(),
                database_uid: String::new(),
                expose: spec.expose,
                origin: spec.initial_primary.clone(),
                primary: (policy.primary.as_ref().unwrap_or(&spec.initial_primary)).clone(),
                successor: None,
                unfenced: BTreeSet::new(),
            }),
            Ok(_) => Replication::Pending(SuspendReason::new(format!(
                "waiting for the hub to accept {key}; see its condition Ready"
            ))),
        }
    }

    /// The primary cluster of `template`, if it is a replicated database.
    pub(crate) fn find_primary_cluster(&self, template: &ObjectKey) -> Option<String> {
        match DATABASE
            .matches_key(template)
            .then(|| self.resolve_replication(template, None))
        {
            Some(Replication::Active(state)) => Some(state.primary),
            _ => None,
        }
    }
}

/// Keeps the primary and its successor among the targets. The policy's controller reads the
/// condition's reason, and starts a switchover.
pub(in crate::propagation::plan) fn retain_primary(
    context: &PlanContext,
    template: &ObjectKey,
    prior: &BindingSpec,
    scheduling: &mut SchedulingOutcome,
) {
    let Some(Replication::Active(state)) = DATABASE
        .matches_key(template)
        .then(|| context.resolve_replication(template, Some(&prior.resource.uid)))
    else {
        return;
    };
    for name in state.successor.iter().chain([&state.primary]) {
        let targets = &mut scheduling.result.clusters;
        if !prior.is_target_cluster(name)
            || context.get_cluster(name).is_none()
            || targets.iter().any(|target| target.name == *name)
        {
            continue;
        }
        targets.push(TargetCluster {
            name: name.clone(),
            replicas: None,
        });
        targets.sort_by(|first, second| first.name.cmp(&second.name));
        scheduling
            .evictions
            .retain(|eviction| eviction.cluster != *name);
        if *name == state.primary {
            scheduling.scheduled = Condition::from_scheduled_reason(
                ScheduledReason::PrimaryRetained,
                &format!("{name} stays a target until another cluster is the primary"),
            );
        }
    }
}
