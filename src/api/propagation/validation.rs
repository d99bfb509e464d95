//! Validation of propagation policies.

use std::collections::HashSet;

use serde_json::Value;

use super::*;
use crate::api::object::ObjectExt;
use crate::api::selector::ClusterAffinity;
use crate::api::{FieldError, ValidationErrors, decode_field_strictly, selector};

impl PropagationSpec {
    /// Decodes and validates the spec of a PropagationPolicy or a ClusterPropagationPolicy.
    pub fn from_object(policy: &Value) -> Result<Self, ValidationErrors> {
        let spec: Self = decode_field_strictly(policy, "spec")?;
        let mut validator = PropagationValidator::default();
        validator.validate_spec(&spec, policy.namespace());
        ValidationErrors::ensure_empty(validator.errors)?;
        Ok(spec)
    }
}

#[derive(Default)]
struct PropagationValidator {
    errors: Vec<FieldError>,
}

impl PropagationValidator {
    fn add_error_if(&mut self, condition: bool, field: impl Into<String>, message: &str) {
        if condition {
            self.errors.push(FieldError::new(field, message));
        }
    }

    fn validate_spec(&mut self, spec: &PropagationSpec, namespace: &str) {
        self.add_error_if(
            spec.resource_selectors.is_empty(),
            "spec.resourceSelectors",
            "requires at least one selector",
        );
        self.errors.extend(selector::validate_resource_selectors(
            &spec.resource_selectors,
            namespace,
        ));
        for (index, selector) in spec.resource_selectors.iter().enumerate() {
            self.add_error_if(
                spec.preemption == PreemptionBehavior::Always && selector.name.is_empty(),
                format!("spec.resourceSelectors[{index}].name"),
                "is required when preemption is Always",
            );
        }
        self.add_error_if(
            !["", DEFAULT_SCHEDULER].contains(&spec.scheduler_name.as_str()),
            "spec.schedulerName",
            "only default-scheduler is supported",
        );
        if let Some(suspension) = &spec.suspension {
            self.add_error_if(
                suspension.dispatching
                    && !suspension.dispatching_on_clusters.cluster_names.is_empty(),
                "spec.suspension",
                "set dispatching or dispatchingOnClusters, not both",
            );
        }
        self.validate_placement(&spec.placement);
        if let Some(failover) = &spec.failover {
            self.validate_failover(failover, spec);
        }
    }

    fn validate_placement(&mut self, placement: &Placement) {
        if let Some(WorkloadAffinity {
            affinity,
            anti_affinity,
        }) = &placement.workload_affinity
        {
            let field = "spec.placement.workloadAffinity";
            for (name, group) in [("affinity", affinity), ("antiAffinity", anti_affinity)] {
                let is_invalid = group
                    .iter()
                    .any(|group| !selector::is_valid_label_key(&group.group_by_label_key));
                self.add_error_if(
                    is_invalid,
                    format!("{field}.{name}.groupByLabelKey"),
                    "must be a label key",
                );
            }
            let is_contradictory = affinity.is_some() && affinity == anti_affinity;
            self.add_error_if(
                is_contradictory,
                field,
                "affinity and antiAffinity must use different labels",
            );
        }
        if let Some(affinity) = &placement.cluster_affinity {
            self.errors.extend(selector::validate_affinity(
                affinity,
                "spec.placement.clusterAffinity",
            ));
            self.add_error_if(
                !placement.cluster_affinities.is_empty(),
                "spec.placement",
                "set clusterAffinity or clusterAffinities, not both",
            );
        }
        self.validate_affinity_terms(placement);
        for (index, toleration) in placement.cluster_tolerations.iter().enumerate() {
            self.add_error_if(
                toleration.operator == TolerationOperator::Exists && !toleration.value.is_empty(),
                format!("spec.placement.clusterTolerations[{index}].value"),
                "would be ignored, since the operator is Exists",
            );
        }
        self.validate_spread_constraints(&placement.spread_constraints);
        let weights = placement
            .replica_scheduling
            .iter()
            .flat_map(|scheduling| &scheduling.weight_preference.static_weight_list);
        for (index, entry) in weights.enumerate() {
            let field = format!(
                "spec.placement.replicaScheduling.weightPreference.staticWeightList[{index}]"
            );
            self.errors.extend(selector::validate_affinity(
                &entry.target_cluster,
                &format!("{field}.targetCluster"),
            ));
            self.add_error_if(
                entry.weight < 1,
                format!("{field}.weight"),
                "must be at least 1",
            );
        }
    }

    fn validate_affinity_terms(&mut self, placement: &Placement) {
        let mut names = HashSet::new();
        for (index, term) in placement.cluster_affinities.iter().enumerate() {
            let field = format!("spec.placement.clusterAffinities[{index}]");
            let affinity = term.to_cluster_affinity();
            self.validate_named_affinity(&field, &term.affinity_name, &affinity, &mut names);
            if term.overflow_affinities.is_empty() {
                continue;
            }
            let field = format!("{field}.overflowAffinities");
            self.add_error_if(
                !placement.requires_capacity(),
                &field,
                "requires dynamicWeight or Aggregated replica scheduling",
            );
            self.add_error_if(
                affinity == ClusterAffinity::default(),
                &field,
                "requires a cluster selector in its affinity term",
            );
            let mut names = HashSet::from([term.affinity_name.as_str()]);
            for (index, tier) in term.overflow_affinities.iter().enumerate() {
                self.validate_named_affinity(
                    &format!("{field}[{index}]"),
                    &tier.affinity_name,
                    &tier.to_cluster_affinity(),
                    &mut names,
                );
            }
        }
    }

    fn validate_named_affinity<'a>(
        &mut self,
        field: &str,
        name: &'a str,
        affinity: &ClusterAffinity,
        names: &mut HashSet<&'a str>,
    ) {
        let name_field = format!("{field}.affinityName");
        let is_valid_name = name.len() <= 32 && selector::is_valid_label_key(name);
        self.add_error_if(
            !is_valid_name,
            &name_field,
            "must be a label key of 1 to 32 characters",
        );
        self.add_error_if(!names.insert(name), name_field, "is already used");
        self.errors
            .extend(selector::validate_affinity(affinity, field));
    }

    fn validate_spread_constraints(&mut self, constraints: &[SpreadConstraint]) {
        let mut fields = Vec::new();
        for (index, constraint) in constraints.iter().enumerate() {
            let field = |name: &str| format!("spec.placement.spreadConstraints[{index}].{name}");
            let label = &constraint.spread_by_label;
            self.add_error_if(
                !label.is_empty()
                    && (constraint.spread_by_field != SpreadField::Cluster
                        || !selector::is_valid_label_key(label)),
                field("spreadByLabel"),
                "must be a label key, and cannot be used together with spreadByField",
            );
            self.add_error_if(
                constraint.min_groups < 0,
                field("minGroups"),
                "must not be negative",
            );
            self.add_error_if(
                constraint.max_groups < 0,
                field("maxGroups"),
                "must not be negative",
            );
            self.add_error_if(
                (1..constraint.min_groups).contains(&constraint.max_groups),
                field("maxGroups"),
                "is less than minGroups",
            );
            if fields.contains(&(constraint.spread_by_field, label)) {
                self.errors.push(FieldError::new(
                    field("spreadByField"),
                    "is already constrained",
                ));
            } else {
                fields.push((constraint.spread_by_field, label));
            }
        }
        self.add_error_if(
            fields
                .iter()
                .any(|(field, _)| *field != SpreadField::Cluster)
                && !constraints.iter().any(SpreadConstraint::counts_clusters),
            "spec.placement.spreadConstraints",
            "also requires a constraint with spreadByField: cluster",
        );
    }

    fn validate_preservation(&mut self, preservation: Option<&StatePreservation>, parent: &str) {
        for (index, rule) in preservation
            .iter()
            .flat_map(|preservation| &preservation.rules)
            .enumerate()
        {
            let field = |name: &str| {
                format!("spec.failover.{parent}.statePreservation.rules[{index}].{name}")
            };
            let key = &rule.alias_label_name;
            let is_valid_key =
                selector::is_valid_label_key(key) && !key.starts_with("pennant.dev/");
            self.add_error_if(
                !is_valid_key,
                field("aliasLabelName"),
                "must be a label key outside pennant.dev",
            );
            let message = "must have only fields and indices, as in {.jobStatus.jobId}";
            self.add_error_if(rule.to_pointer().is_none(), field("jsonPath"), message);
        }
    }

    fn validate_failover(&mut self, failover: &FailoverBehavior, spec: &PropagationSpec) {
        if let Some(application) = &failover.application {
            let field = |name: &str| format!("spec.failover.application.{name}");
            self.add_error_if(
                !spec.propagate_deps,
                "spec.propagateDeps",
                "must be true for application failover",
            );
            self.add_error_if(
                application
                    .decision_conditions
                    .toleration_seconds
                    .is_some_and(|seconds| seconds < 0),
                field("decisionConditions.tolerationSeconds"),
                "must not be negative",
            );
            if let Some(seconds) = application.grace_period_seconds {
                let is_graceful = application.purge_mode == PurgeMode::Gracefully;
                self.add_error_if(
                    seconds < 1,
                    field("gracePeriodSeconds"),
                    "must be at least 1",
                );
                self.add_error_if(
                    !is_graceful,
                    field("gracePeriodSeconds"),
                    "requires purgeMode: Gracefully",
                );
            }
            self.validate_preservation(application.state_preservation.as_ref(), "application");
        }
        if let Some(cluster) = &failover.cluster {
            let field = |name: &str| format!("spec.failover.cluster.{name}");
            self.add_error_if(
                cluster.purge_mode == PurgeMode::Never,
                field("purgeMode"),
                "must be Directly or Gracefully",
            );
            self.validate_preservation(cluster.state_preservation.as_ref(), "cluster");
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn decode_spec(mut spec: Value) -> Result<PropagationSpec, ValidationErrors> {
        spec["resourceSelectors"] = json!([{"apiVersion": "apps/v1", "kind": "Deployment"}]);
        PropagationSpec::from_object(&json!({"metadata": {"namespace": "shop"}, "spec": spec}))
    }

    #[test]
    fn validation_error_names_field_and_cause() {
        let spread = |constraints: Value| json!({"placement": {"spreadConstraints": constraints}});
        let terms = |terms: Value| json!({"placement": {"clusterAffinities": terms}});
        for (spec, expected) in [
            (
                json!({"schedulerName": "mine"}),
                "spec.schedulerName: only default-scheduler",
            ),
            (
                json!({"schedulePriority": {"priorityClassName": "a"}}),
                "spec.schedulePriority: missing field `priorityClassSource`",
            ),
            (
                json!({"placement": {"workloadAffinity": {"affinity": {"groupByLabelKey": "a b"}}}}),
                "affinity.groupByLabelKey: must be a label key",
            ),
            (
                json!({"preemption": "Always"}),
                "resourceSelectors[0].name: is required",
            ),
            (
                json!({"failover": {"application": {}}}),
                "spec.propagateDeps: must be true",
            ),
            (
                json!({"failover": {"cluster": {"statePreservation": {"rules": [
                    {"aliasLabelName": "a", "jsonPath": "{.items[*].id}"},
                ]}}}}),
                "rules[0].jsonPath: must have only fields and indices",
            ),
            (
                json!({"failover": {"cluster": {"purgeMode": "Never"}}}),
                "purgeMode: must be Directly or Gracefully",
            ),
            (
                spread(json!([{"spreadByLabel": "rack", "spreadByField": "zone"}])),
                "[0].spreadByLabel: must be a label key, and cannot be used together",
            ),
            (
                spread(json!([{"minGroups": 3, "maxGroups": 2}])),
                "[0].maxGroups: is less than minGroups",
            ),
            (
                spread(json!([{"spreadByField": "zone"}])),
                "also requires a constraint with spreadByField: cluster",
            ),
            (
                spread(json!([{}, {}])),
                "[1].spreadByField: is already constrained",
            ),
            (
                terms(json!([{"affinityName": "a", "clusterName": ["x"]}])),
                "[0].clusterName: unknown field",
            ),
            (
                terms(json!([{"affinityName": "a"}, {"affinityName": "a"}])),
                "[1].affinityName: is already used",
            ),
            (
                terms(json!([{"affinityName": "a b"}])),
                "[0].affinityName: must be a label key",
            ),
            (
                terms(json!([{
                    "affinityName": "a",
                    "exclude": ["x"],
                    "overflowAffinities": [{"affinityName": "b"}],
                }])),
                "overflowAffinities: requires dynamicWeight or Aggregated",
            ),
        ] {
            let message = decode_spec(spec).unwrap_err().to_string();
            assert!(message.contains(expected), "{message}");
        }
    }

    #[test]
    fn propagation_spec_applies_karmada_defaults() {
        assert_eq!(
            decode_spec(json!({}))
                .unwrap()
                .placement
                .resolve_replica_strategy(),
            ReplicaStrategy::Duplicated
        );
        let divided = decode_spec(json!({"placement": {"replicaScheduling": {}}})).unwrap();
        assert_eq!(
            divided.placement.resolve_replica_strategy(),
            ReplicaStrategy::Static(&[])
        );
        let legacy_spec = json!({
            "propagateDeps": true,
            "failover": {"application": {"purgeMode": "Immediately"}},
        });
        assert_eq!(
            decode_spec(legacy_spec)
                .unwrap()
                .failover
                .unwrap()
                .application
                .unwrap()
                .purge_mode,
            PurgeMode::Directly
        );
    }
}
