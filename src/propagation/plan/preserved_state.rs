//! Carries status fields of an evicted member object to labels of its replacement.

use std::collections::BTreeMap;

use serde_json::Value;

use super::PlanInput;
use crate::api::binding::TargetCluster;
use crate::api::propagation::PropagationSpec;
use crate::api::selector::is_valid_label_value;
use crate::propagation::scheduler::ClusterEviction;

/// Updates `labels` from the last status of each evicted cluster among `previous_targets`. Returns
/// the paths that have no value that a label can hold; the failover proceeds without them.
pub(super) fn preserve_state(
    labels: &mut BTreeMap<String, String>,
    input: &PlanInput<'_>,
    policy: &PropagationSpec,
    (evictions, previous_targets): (&[ClusterEviction], &[TargetCluster]),
) -> Vec<String> {
    let Some(failover) = &policy.failover else {
        labels.clear();
        return Vec::new();
    };
    let application_rules = failover
        .application
        .iter()
        .flat_map(|application| &application.state_preservation);
    let cluster_rules = failover
        .cluster
        .iter()
        .flat_map(|cluster| &cluster.state_preservation);
    let rules: Vec<_> = application_rules
        .chain(cluster_rules)
        .flat_map(|preservation| &preservation.rules)
        .collect();
    labels.retain(|key, _| rules.iter().any(|rule| rule.alias_label_name == *key));
    let is_target = |eviction: &&ClusterEviction| {
        previous_targets
            .iter()
            .any(|target| target.name == eviction.cluster)
    };
    let Some(eviction) = evictions
        .iter()
        .find(is_target)
        .filter(|_| !rules.is_empty())
    else {
        return Vec::new();
    };
    let observed = (input.get_observed_state)(&eviction.cluster).last_status;
    let status = observed
        .as_ref()
        .and_then(|observed| observed.status.as_ref());
    let mut missing_paths = Vec::new();
    for rule in rules {
        let value = match rule
            .to_pointer()
            .and_then(|pointer| status?.pointer(&pointer))
        {
            Some(Value::String(text)) => Some(text.clone()),
            Some(value @ (Value::Number(_) | Value::Bool(_))) => Some(value.to_string()),
            _ => None,
        };
        match value.filter(|value| is_valid_label_value(value)) {
            Some(value) => _ = labels.insert(rule.alias_label_name.clone(), value),
            None => missing_paths.push(rule.json_path.clone()),
        }
    }
    missing_paths
}
