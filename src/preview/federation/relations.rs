//! The objects other than policies that act on a template, for `pennant explain`.

use super::references::ObjectReference;
use super::{find_template, iter_templates_of_kind, render_derived_service};
use crate::api::autoscaling::cron::CronAutoscalerSpec;
use crate::api::autoscaling::{AutoscalerSpec, CRON_FEDERATED_HPA, FEDERATED_HPA};
use crate::api::multi_cluster_service::SERVICE_EXPORT;
use crate::api::object::{ObjectKey, format_truncated_list};
use crate::api::quota::{FEDERATED_QUOTA, QuotaSpec, normalize_quota_key};
use crate::api::rebalancer::REBALANCER;
use crate::preview::{MAX_LISTED_NAMES, format_cluster_names, list_cluster_names};
use crate::propagation::plan::{PlanSet, PlannedTemplate};

/// Lists each object that acts on `planned`, with its effect. For a quota, it lists the templates
/// that count toward it.
pub(crate) fn list_relations(
    plan_set: &PlanSet,
    references: &[ObjectReference],
    planned: &PlannedTemplate,
) -> Vec<(ObjectKey, String)> {
    let key = &planned.template.key;
    let list_sources = |target: &ObjectKey| -> Vec<&ObjectKey> {
        (references.iter())
            .filter(|reference| reference.target == *target)
            .map(|reference| &reference.source)
            .collect()
    };
    let mut sources = list_sources(key);
    let schedules: Vec<_> = (sources.iter())
        .filter(|source| FEDERATED_HPA.matches_key(source))
        .flat_map(|source| list_sources(source))
        .collect();
    sources.extend(schedules);
    sources.extend(SERVICE_EXPORT.matches_key(key).then_some(key));
    let mut relations: Vec<_> = (sources.into_iter())
        .filter_map(|source| Some((source.clone(), describe_effect(plan_set, source)?)))
        .collect();
    for quota in iter_templates_of_kind(plan_set, FEDERATED_QUOTA) {
        if quota.template.key == *key {
            relations.extend(plan_set.templates.iter().filter_map(|user| {
                let usage = format_usage(quota, user)?;
                Some((user.template.key.clone(), format!("uses {usage}")))
            }));
        } else if let Some(usage) = format_usage(quota, planned) {
            relations.push((quota.template.key.clone(), format!("counts {usage}")));
        }
    }
    relations
}

fn describe_effect(plan_set: &PlanSet, source: &ObjectKey) -> Option<String> {
    let parse_source = || Some(find_template(plan_set, source)?.template.parse_object());
    if FEDERATED_HPA.matches_key(source) {
        let range = (AutoscalerSpec::from_object(&parse_source()?).ok()?).get_replica_range();
        let (min_replicas, max_replicas) = range.into_inner();
        Some(format!(
            "keeps the replica count from {min_replicas} to {max_replicas}"
        ))
    } else if CRON_FEDERATED_HPA.matches_key(source) {
        let spec = CronAutoscalerSpec::from_object(&parse_source()?).ok()?;
        let subject = if spec.targets_autoscaler() {
            "the FederatedHPA's bounds"
        } else {
            "the replica count"
        };
        let rules = (spec.rules.iter()).map(|rule| format!("{} ({})", rule.name, rule.schedule));
        let rules = format_truncated_list(rules, MAX_LISTED_NAMES);
        Some(format!("sets {subject} by the rules {rules}"))
    } else if SERVICE_EXPORT.matches_key(source) {
        let group = render_derived_service(plan_set, source)?;
        let consumers = format_cluster_names(&list_cluster_names(&group, None));
        Some(format!(
            "creates {} on {consumers}",
            group.manifests().first()?.key
        ))
    } else if REBALANCER.matches_key(source) {
        Some("reschedules the template once".to_owned())
    } else {
        let mut shared_services = plan_set.context.peers.iter_shared_services();
        let scope = shared_services.find(|(key, _)| key == source)?.1?;
        let [providers, consumers] =
            [&scope.providers, &scope.consumers].map(|names| match names {
                None => "all clusters".to_owned(),
                Some(names) => format_truncated_list(names.iter(), MAX_LISTED_NAMES),
            });
        Some(format!(
            "copies the endpoints of {providers} to {consumers}"
        ))
    }
}

/// What `user` counts toward each limit of `quota`. `None` if that is nothing.
fn format_usage(quota: &PlannedTemplate, user: &PlannedTemplate) -> Option<String> {
    let usage = &user.plan.binding.as_ref()?.quota_usage;
    if usage.is_empty() || user.template.key.namespace() != quota.template.key.namespace() {
        return None;
    }
    let spec = QuotaSpec::from_object(&quota.template.parse_object()).ok()?;
    let amounts: Vec<_> = (spec.overall.iter())
        .filter_map(|(key, limit)| {
            let amount = usage.get(&normalize_quota_key(key)?)?;
            Some(format!("{key} {amount} of {limit}"))
        })
        .collect();
    (!amounts.is_empty()).then(|| amounts.join(", "))
}
