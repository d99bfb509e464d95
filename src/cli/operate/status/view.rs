//! Formats the tables of `pennant status` from Clusters and bindings.

use std::collections::BTreeMap;

use indexmap::IndexSet;
use serde_json::{Value, json};

use crate::api::binding::{ClusterStatusGroup, ResourceBinding, SyncState};
use crate::api::cluster::Cluster;
use crate::api::condition::ScheduledReason;
use crate::api::health::ResourceHealth;
use crate::api::object::{
    ObjectExt, ObjectKey, escape_control_chars, format_truncated_list, truncate_text,
};
use crate::api::{self, condition};
use crate::cli::format_table;
use crate::cli::objects::binding_index::{find_reconcile_failure, find_unscheduled_status};
use crate::cli::operate::placement_diff;
use crate::cli::operate::revert::NEWER_WRITE_REMEDY;
use crate::cli::operate::selection::TemplateSelection;
use crate::preview::is_binding_name_of;
use crate::propagation::scheduler::format_taint;

/// The message length limit in the overview. The per-object view does not truncate.
const MAX_MESSAGE_LENGTH: usize = 100;

pub(crate) struct StatusView<'a> {
    clusters: ClusterIndex,
    pub(crate) bindings: BTreeMap<ObjectKey, ResourceBinding>,
    /// The error of each binding that can belong to a selected template.
    pub(crate) undecodable_bindings: BTreeMap<ObjectKey, String>,
    /// The errors of the Clusters that are missing from `clusters`.
    invalid_clusters: Vec<String>,
    named_keys: &'a IndexSet<ObjectKey>,
}

/// The status of a template on one cluster.
#[derive(serde::Serialize)]
pub(crate) struct MemberObjectStatus<'a> {
    #[serde(rename = "name")]
    pub(crate) cluster: &'a str,
    /// Set if replicas are divided.
    replicas: Option<i64>,
    pub(crate) state: SyncState,
    pub(crate) health: ResourceHealth,
    pub(crate) message: String,
}

/// Counts of member objects.
#[derive(Clone, Copy, Default)]
struct SyncCounts {
    desired: usize,
    applied: usize,
    healthy: usize,
}

impl SyncCounts {
    fn record_object(&mut self, (state, health): (SyncState, ResourceHealth)) {
        self.desired += 1;
        self.applied += usize::from(state.is_applied());
        self.healthy += usize::from(health == ResourceHealth::Healthy);
    }

    fn to_cells(self) -> [String; 2] {
        [self.applied, self.healthy].map(|count| format!("{count}/{}", self.desired))
    }
}

/// Empty if the hub cannot reconcile the template, since the statuses then precede its last edit.
fn index_status_by_cluster(binding: &ResourceBinding) -> BTreeMap<&str, &ClusterStatusGroup> {
    let is_current = find_reconcile_failure(binding).is_none();
    let groups = binding.status.clusters.iter().filter(|_| is_current);
    groups
        .flat_map(|group| group.names.iter().map(move |name| (name.as_str(), group)))
        .collect()
}

/// Clusters by name. The health of an object on one that is not ready is unknown.
#[derive(Default)]
pub(crate) struct ClusterIndex(pub(crate) BTreeMap<String, Cluster>);

impl ClusterIndex {
    /// One entry for each cluster that `binding` targets or still has an object on.
    pub(crate) fn list_member_statuses<'b>(
        &self,
        binding: &'b ResourceBinding,
    ) -> Vec<MemberObjectStatus<'b>> {
        let groups = index_status_by_cluster(binding);
        let mut clusters = binding.spec.list_target_clusters();
        clusters.extend(groups.keys());
        clusters.sort_unstable();
        clusters.dedup();
        let build_status = |cluster: &'b str| {
            let group = groups.get(cluster).copied();
            let (state, health) = self.get_state_and_health(cluster, group);
            let mut targets = binding.spec.clusters.iter();
            let message = self
                .find_not_ready_cluster(cluster)
                .map(describe_cluster_error)
                .or(group.map(|group| group.message.clone()));
            MemberObjectStatus {
                cluster,
                replicas: targets
                    .find(|target| target.name == cluster)
                    .and_then(|target| target.replicas),
                state,
                health,
                message: message.unwrap_or_default(),
            }
        };
        clusters.into_iter().map(build_status).collect()
    }

    fn find_not_ready_cluster(&self, cluster: &str) -> Option<&Cluster> {
        self.0.get(cluster).filter(|cluster| cluster.is_not_ready())
    }

    pub(crate) fn get_state_and_health(
        &self,
        cluster: &str,
        group: Option<&ClusterStatusGroup>,
    ) -> (SyncState, ResourceHealth) {
        let health = group
            .filter(|_| self.find_not_ready_cluster(cluster).is_none())
            .map_or(ResourceHealth::Unknown, |group| group.health);
        (
            group.map_or(SyncState::Pending, |group| group.state),
            health,
        )
    }
}

impl<'a> StatusView<'a> {
    pub(crate) fn new<'o>(
        objects: impl Iterator<Item = &'o Value>,
        selection: &'a TemplateSelection,
    ) -> Self {
        let mut view = Self {
            clusters: ClusterIndex::default(),
            bindings: BTreeMap::new(),
            undecodable_bindings: BTreeMap::new(),
            invalid_clusters: Vec::new(),
            named_keys: &selection.named_keys,
        };
        for object in objects {
            let key = object.to_key();
            if api::CLUSTER.matches_key(&key) {
                match Cluster::from_object(object) {
                    Ok(cluster) => _ = view.clusters.0.insert(cluster.name.clone(), cluster),
                    Err(errors) => view
                        .invalid_clusters
                        .push(format!("{key} is invalid: {errors}")),
                }
                continue;
            }
            match ResourceBinding::decode_object(object) {
                Ok(binding) => {
                    let template = binding.get_template_key();
                    if binding.has_valid_name() && selection.contains_template(&template) {
                        view.bindings.insert(template, binding);
                    }
                }
                Err(error) if selection.may_contain_binding(&key) => {
                    view.undecodable_bindings.insert(key, error.to_string());
                }
                Err(_) => {}
            }
        }
        view
    }

    /// Whether `template` has a binding, or may have one that cannot be decoded.
    pub(crate) fn has_binding(&self, template: &ObjectKey) -> bool {
        self.bindings.contains_key(template)
            || (self.undecodable_bindings.keys()).any(|key| is_binding_name_of(key, template))
    }

    pub(crate) fn is_every_named_object_unbound(&self) -> bool {
        !self.named_keys.is_empty() && !self.named_keys.iter().any(|key| self.has_binding(key))
    }

    pub(crate) fn format_tables(&self) -> String {
        let tables = if self.named_keys.is_empty() {
            self.format_overview()
        } else {
            self.format_member_objects()
        };
        let newer_write_count = (self.bindings.values())
            .filter(|binding| binding.status.newer_write_at.is_some())
            .count();
        let newer_write_note = (newer_write_count > 0).then(|| {
            format!("Objects that are newer on a member than on the hub: {newer_write_count}. {NEWER_WRITE_REMEDY}")
        });
        let notes: String = (self.invalid_clusters.iter())
            .chain(self.undecodable_bindings.values())
            .chain(&newer_write_note)
            .map(|note| escape_control_chars(note) + "\n")
            .collect();
        if notes.is_empty() {
            tables
        } else {
            format!("{tables}\n{notes}")
        }
    }

    /// Builds the output of `-o json`. `unbound` has the reason of each object without a binding.
    pub(crate) fn to_json<'u>(
        &self,
        unbound: impl Iterator<Item = (&'u ObjectKey, &'u String)>,
    ) -> Value {
        let describe_object = |key: &ObjectKey, message: &str| {
            json!({
                "group": key.group_kind().group,
                "kind": key.kind(),
                "namespace": key.namespace(),
                "name": key.name(),
                "message": message,
            })
        };
        let describe_member = |cluster: &Cluster| {
            json!({
                "name": cluster.name,
                "ready": cluster.get_readiness(),
                "version": cluster.status.kubernetes_version,
                "taints": Vec::from_iter(cluster.spec.taints.iter().map(format_taint)),
                "message": describe_cluster_error(cluster),
            })
        };
        let describe_binding = |(key, binding): (&ObjectKey, &ResourceBinding)| {
            let mut object = describe_object(key, &summarize_binding(binding));
            object["policy"] = json!(binding.spec.policy.as_ref().map(|policy| &policy.name));
            object["members"] = json!(self.clusters.list_member_statuses(binding));
            object
        };
        let errors = self
            .invalid_clusters
            .iter()
            .chain(self.undecodable_bindings.values());
        let unbound = unbound.filter(|(key, _)| !self.has_binding(key));
        json!({
            "members": Vec::from_iter(self.clusters.0.values().map(describe_member)),
            "objects": Vec::from_iter(self.bindings.iter().map(describe_binding)),
            "notPropagated": Vec::from_iter(unbound.map(|(key, reason)| describe_object(key, reason))),
            "errors": Vec::from_iter(errors),
        })
    }

    fn format_overview(&self) -> String {
        let mut by_cluster = BTreeMap::<&str, SyncCounts>::new();
        let mut rows = Vec::new();
        for (key, binding) in &self.bindings {
            let groups = index_status_by_cluster(binding);
            let mut counts = SyncCounts::default();
            let message = summarize_binding(binding);
            // Automatically propagated Namespaces are hidden unless they have a message.
            if api::NAMESPACE.matches_key(key)
                && binding.spec.policy.is_none()
                && message.is_empty()
            {
                continue;
            }
            for cluster in binding.spec.list_target_clusters() {
                let state_and_health = self
                    .clusters
                    .get_state_and_health(cluster, groups.get(cluster).copied());
                counts.record_object(state_and_health);
                by_cluster
                    .entry(cluster)
                    .or_default()
                    .record_object(state_and_health);
            }
            let policy = match (&binding.spec.policy, binding.spec.required_by.is_empty()) {
                (Some(policy), _) => policy.name.clone(),
                (None, false) => "(dependency)".to_owned(),
                (None, true) => "<none>".to_owned(),
            };
            let object_cells = [
                key.namespace().to_owned(),
                format_object_name(key),
                policy,
                placement_diff::format_placement(&binding.spec),
            ];
            rows.push(
                [
                    &object_cells[..],
                    &counts.to_cells(),
                    &[truncate_text(&message, MAX_MESSAGE_LENGTH)],
                ]
                .concat(),
            );
        }
        rows.sort();
        let build_member_row = |cluster: &Cluster| {
            let ready = cluster
                .get_readiness()
                .map_or("Unknown", |ready| if ready { "True" } else { "False" });
            let cluster_cells = [
                cluster.name.clone(),
                ready.to_owned(),
                cluster.status.kubernetes_version.clone(),
            ];
            let counts = by_cluster
                .get(cluster.name.as_str())
                .copied()
                .unwrap_or_default()
                .to_cells();
            let taints = format_truncated_list(cluster.spec.taints.iter().map(format_taint), 3);
            [
                &cluster_cells[..],
                &counts,
                &[
                    taints,
                    truncate_text(&describe_cluster_error(cluster), MAX_MESSAGE_LENGTH),
                ],
            ]
            .concat()
        };
        let mut tables = Vec::new();
        if !self.clusters.0.is_empty() {
            let header = [
                "MEMBER", "READY", "VERSION", "APPLIED", "HEALTHY", "TAINTS", "MESSAGE",
            ];
            tables.push(format_table(
                &header,
                self.clusters.0.values().map(build_member_row),
            ));
        }
        tables.push(if rows.is_empty() {
            "No objects are propagated.\n".to_owned()
        } else {
            let header = [
                "NAMESPACE",
                "OBJECT",
                "POLICY",
                "CLUSTERS",
                "APPLIED",
                "HEALTHY",
                "MESSAGE",
            ];
            format_table(&header, rows)
        });
        tables.join("\n")
    }

    fn format_member_objects(&self) -> String {
        let mut rows = Vec::new();
        let mut notes = String::new();
        for (key, binding) in &self.bindings {
            for status in self.clusters.list_member_statuses(binding) {
                rows.push(vec![
                    format_object_name(key),
                    status.cluster.to_owned(),
                    status
                        .replicas
                        .map_or("-".to_owned(), |count| count.to_string()),
                    status.state.to_string(),
                    status.health.to_string(),
                    status.message,
                ]);
            }
            let drift = binding.status.last_drift.as_ref();
            let drift = drift.map(|drift| {
                format!(
                    "drift corrected on {} at {}: {}",
                    drift.cluster, drift.time, drift.message
                )
            });
            for note in find_unscheduled_status(binding)
                .map(|status| status.message.to_owned())
                .into_iter()
                .chain(find_reconcile_failure(binding).map(str::to_owned))
                .chain(find_division_note(binding))
                .chain(drift)
            {
                notes +=
                    &(escape_control_chars(&format!("{}: {note}", format_object_name(key))) + "\n");
            }
        }
        format_table(
            &[
                "OBJECT", "CLUSTER", "REPLICAS", "STATE", "HEALTH", "MESSAGE",
            ],
            rows,
        ) + &notes
    }
}

pub(crate) fn format_object_name(key: &ObjectKey) -> String {
    format!("{}/{}", key.kind().to_lowercase(), key.name())
}

/// Returns why replicas are duplicated although the policy divides them.
fn find_division_note(binding: &ResourceBinding) -> Option<String> {
    let scheduled = condition::find_condition(&binding.status.conditions, condition::SCHEDULED);
    scheduled
        .filter(|scheduled| scheduled.has_reason(ScheduledReason::NotDivided))
        .map(|scheduled| scheduled.message.clone())
}

/// Returns the highest-priority message of `binding`, or an empty string if it has none.
pub(crate) fn summarize_binding(binding: &ResourceBinding) -> String {
    let reportable_groups = binding
        .status
        .clusters
        .iter()
        .filter(|group| !group.state.is_applied() || !group.message.is_empty());
    let worst_state_message = reportable_groups.max_by_key(|group| group.state).map(
        |ClusterStatusGroup {
             names,
             state,
             message,
             ..
         }| {
            format!(
                "{state} on {}: {message}",
                format_truncated_list(names.iter(), 2)
            )
            .trim_end_matches(": ")
            .to_owned()
        },
    );
    find_reconcile_failure(binding)
        .or(find_unscheduled_status(binding).map(|status| status.message))
        .map(str::to_owned)
        .or(worst_state_message)
        .or_else(|| find_division_note(binding))
        .unwrap_or_default()
}

/// Returns the message of the first condition that is not True, or an empty string.
pub(crate) fn describe_cluster_error(cluster: &Cluster) -> String {
    let failing = cluster
        .status
        .conditions
        .iter()
        .find(|condition| !condition.is_true());
    let last_seen_prefix = cluster
        .status
        .last_seen_time
        .map(|time| format!("last observed at {time}: "))
        .unwrap_or_default();
    failing
        .map(|condition| last_seen_prefix + &condition.message)
        .unwrap_or_default()
}
