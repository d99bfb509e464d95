//! Enforces FederatedResourceQuotas, and renders their static assignments.

mod usage;

use std::sync::Arc;

use serde_json::{Value, json};

use super::expander::{Expander, ExpansionInput, ExpansionPlan};
use super::render::is_render_accepted;
use super::schedule::SchedulingOutcome;
use super::{PlanContext, PlanGate, PlanInput, RenderGroup, RenderOutcome, TemplateUsage};
use crate::api::binding::TargetCluster;
use crate::api::cluster::Cluster;
use crate::api::condition::ScheduledReason;
use crate::api::object::{ObjectExt, ObjectKey};
use crate::api::quantity::Quantity;
use crate::api::quota::{FEDERATED_QUOTA, QuotaSpec, RESOURCE_QUOTA, normalize_quota_key};
use crate::propagation::interpreter::{InterpreterError, ResourceList};
use crate::propagation::overrides::OverriddenObject;

/// One entry of a quota's `spec.overall`.
#[derive(Clone)]
pub(super) struct QuotaLimit {
    written_key: String,
    usage_key: String,
    limit: Quantity,
}

/// Reads each valid entry, so that an error elsewhere in `quota` lifts no limit.
pub(super) fn parse_quota_limits(quota: &Value) -> Vec<QuotaLimit> {
    let parse_limit = |(key, limit): (&String, &Value)| {
        Some(QuotaLimit {
            written_key: key.clone(),
            usage_key: normalize_quota_key(key)?,
            limit: Quantity::from_json(limit).ok()?,
        })
    };
    // A pod without the value would otherwise run unbounded and count as 0.
    let add_required_value = |entry: QuotaLimit| {
        let required = usage::REQUIRED_KEYS
            .contains(&entry.usage_key.as_str())
            .then(|| QuotaLimit {
                written_key: entry.written_key.clone(),
                usage_key: format!("{}{}", usage::UNSET_PREFIX, entry.usage_key),
                limit: Quantity::default(),
            });
        std::iter::once(entry).chain(required)
    };
    quota["spec"]["overall"]
        .as_object()
        .into_iter()
        .flatten()
        .filter_map(parse_limit)
        .flat_map(add_required_value)
        .collect()
}

/// The clusters whose nodes a quota must count, since `groups` gives them a DaemonSet.
fn list_node_counted_clusters<'a>(
    context: &PlanContext,
    template: &ObjectKey,
    groups: &'a [RenderGroup],
) -> impl Iterator<Item = &'a Arc<Cluster>> {
    let peers = context.peers.get_namespace(template.namespace());
    let has_quota = peers.is_some_and(|peers| !peers.quotas.is_empty());
    let has_daemon_set = move |group: &&RenderGroup| {
        has_quota
            && (group.manifests().iter())
                .any(|manifest| manifest.key.group_kind().is_group_kind("apps", "DaemonSet"))
    };
    (groups.iter().filter(has_daemon_set)).flat_map(|group| group.clusters.iter())
}

/// Whether the usage of `groups` depends on the members' nodes.
pub(super) fn reads_node_counts(
    context: &PlanContext,
    template: &ObjectKey,
    groups: &[RenderGroup],
) -> bool {
    (list_node_counted_clusters(context, template, groups).next()).is_some()
}

fn is_node_count_unknown(context: &PlanContext, cluster: &Cluster) -> bool {
    !context.is_preview() && cluster.status.resource_summary.is_none()
}

/// What the manifests of `groups` use of the resources that a quota limits. It is read from
/// rendered manifests, so no strategy, override or expansion escapes it. A suspended cluster keeps
/// what it has, which `prior_usage` covers.
fn compute_quota_usage(
    context: &PlanContext,
    template: &ObjectKey,
    groups: &[RenderGroup],
    prior_usage: &ResourceList,
) -> Result<ResourceList, InterpreterError> {
    let mut total = ResourceList::new();
    let peers = context.peers.get_namespace(template.namespace());
    let Some(quotas) = peers
        .map(|peers| &peers.quotas)
        .filter(|quotas| !quotas.is_empty())
    else {
        return Ok(total);
    };
    for group in groups {
        for manifest in group.manifests() {
            usage::add_object_usage(
                &mut total,
                &context.interpreters,
                &manifest.parse_object(),
                &group.clusters,
            )?;
        }
    }
    if groups.iter().any(RenderGroup::is_suspended)
        || list_node_counted_clusters(context, template, groups)
            .any(|cluster| is_node_count_unknown(context, cluster))
    {
        for (key, amount) in prior_usage {
            let entry = total.entry(key.clone()).or_default();
            *entry = (*entry).max(*amount);
        }
    }
    total.retain(|key, amount| {
        *amount > Quantity::default()
            && quotas
                .values()
                .flatten()
                .any(|limit| limit.usage_key == *key)
    });
    Ok(total)
}

/// Returns the usage to record, and whether it was checked. Manifests that the members already have
/// are not, so a new or lowered quota stops nothing that runs. The error explains a rejection.
pub(super) fn admit_usage(
    gate: &dyn PlanGate,
    context: &PlanContext,
    input: &PlanInput<'_>,
    scheduling: &SchedulingOutcome,
    groups: &[RenderGroup],
) -> Result<(ResourceList, bool), (ScheduledReason, String)> {
    let (template, no_usage) = (&input.template.key, ResourceList::new());
    let prior_usage = input
        .prior_binding
        .map_or(&no_usage, |binding| &binding.spec.quota_usage);
    let usage = compute_quota_usage(context, template, groups, prior_usage)
        .map_err(|error| (ScheduledReason::InterpreterFailed, error.to_string()))?;
    let find_pending_count = || {
        let cluster = list_node_counted_clusters(context, template, groups)
            .find(|cluster| is_node_count_unknown(context, cluster) && !cluster.is_not_ready())?;
        let message = format!("waiting for the node count of cluster {}", cluster.name);
        Some((ScheduledReason::Unschedulable, message))
    };
    let excess = context.find_quota_excess(template, prior_usage, &usage);
    let Some(rejection) = excess
        .map(|message| (ScheduledReason::QuotaExceeded, message))
        .or_else(find_pending_count)
    else {
        return Ok((usage, true));
    };
    let is_running = input.prior_binding.is_some_and(|binding| {
        *binding.spec.clusters == *scheduling.result.clusters
            && (super::is_stored_revision(groups, &binding.status)
                || is_render_accepted(gate, context, input, scheduling, groups))
    });
    if is_running {
        Ok((usage, false))
    } else {
        Err(rejection)
    }
}

impl PlanContext {
    /// Names the quota that `template` would exceed by growing from `prior_usage` to `usage`.
    pub(crate) fn find_quota_excess(
        &self,
        template: &ObjectKey,
        prior_usage: &ResourceList,
        usage: &ResourceList,
    ) -> Option<String> {
        let peers = self.peers.get_namespace(template.namespace())?;
        let mut limits = peers
            .quotas
            .iter()
            .flat_map(|(name, limits)| limits.iter().map(move |limit| (name, limit)));
        limits.find_map(|(name, entry)| {
            let get_amount =
                |usage: &ResourceList| usage.get(&entry.usage_key).copied().unwrap_or_default();
            let requested = get_amount(usage);
            let own_usage = peers.get_usage(template).map(get_amount);
            let used_by_others = get_amount(&peers.total_usage) - own_usage.unwrap_or_default();
            let is_exceeded =
                requested > get_amount(prior_usage) && used_by_others + requested > entry.limit;
            is_exceeded.then(|| {
                let quota = FEDERATED_QUOTA.build_key(template.namespace(), name);
                entry.format_excess(&quota, requested, used_by_others)
            })
        })
    }
}

impl QuotaLimit {
    fn format_excess(&self, quota: &ObjectKey, requested: Quantity, used: Quantity) -> String {
        let (key, limit) = (&self.written_key, self.limit);
        match self.usage_key.strip_prefix(usage::UNSET_PREFIX) {
            Some(field) => format!("{quota} limits {key}, so each pod must set resources.{field}"),
            None => format!(
                "exceeds {quota}: {key} is limited to {limit}, this object needs {requested}, and others use {used}"
            ),
        }
    }
}

/// The joined clusters that have a static assignment in `quota`. The error is the cause.
pub(super) fn list_assigned_clusters(
    context: &PlanContext,
    quota: &Value,
) -> Result<Vec<TargetCluster>, String> {
    let spec = QuotaSpec::from_object(quota)
        .map_err(|errors| format!("{} is invalid: {errors}", quota.to_key()))?;
    let is_assigned = |cluster: &&Arc<Cluster>| {
        spec.static_assignments
            .iter()
            .any(|assignment| assignment.cluster_name == cluster.name)
    };
    let clusters = context.clusters.iter().filter(is_assigned);
    Ok(clusters
        .map(|cluster| TargetCluster {
            name: cluster.name.clone(),
            replicas: None,
        })
        .collect())
}

/// Renders a ResourceQuota for each static assignment. No override applies to it, since that would
/// let a tenant raise its own limits.
pub(super) struct QuotaExpander<'a>(pub(super) ExpansionInput<'a>);

impl Expander for QuotaExpander<'_> {
    fn render_groups(
        &mut self,
        _: OverriddenObject,
        clusters: Vec<Arc<Cluster>>,
        _: &mut TemplateUsage,
    ) -> Vec<RenderGroup> {
        let quota = self.0.template;
        let assignments = QuotaSpec::from_object(quota)
            .map(|spec| spec.static_assignments)
            .unwrap_or_default();
        let render_cluster = |cluster: Arc<Cluster>| {
            let assignment = assignments
                .iter()
                .find(|assignment| assignment.cluster_name == cluster.name);
            let object = json!({
                "apiVersion": RESOURCE_QUOTA.api_version,
                "kind": RESOURCE_QUOTA.kind,
                "metadata": {"name": quota.name(), "namespace": quota.namespace()},
                "spec": {"hard": assignment.map(|assignment| &assignment.hard)},
            });
            match self.0.render_manifest(&object) {
                Ok(manifest) => RenderGroup::new(
                    vec![cluster],
                    RenderOutcome::Manifests(vec![Arc::new(manifest)]),
                ),
                Err(reason) => RenderGroup::from_suspension(vec![cluster], reason),
            }
        };
        clusters.into_iter().map(render_cluster).collect()
    }

    fn finish_expansion(self: Box<Self>, _: &mut [RenderGroup]) -> ExpansionPlan {
        ExpansionPlan::default()
    }
}
