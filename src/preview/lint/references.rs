//! Checks what autoscalers, shared Services, quotas, rebalancers and policies name.

use crate::api::DATABASE;
use crate::api::autoscaling::{
    AutoscalerSpec, CRON_FEDERATED_HPA, FEDERATED_HPA, MetricSource, TargetType,
};
use crate::api::object::{ObjectKey, as_items};
use crate::api::policy_status::{FindingCode, LintFinding};
use crate::api::propagation::PRIORITY_CLASS;
use crate::api::quota::{FEDERATED_QUOTA, QuotaSpec};
use crate::api::selector::ClusterAffinity;
use crate::preview::InputMode;
use crate::preview::federation::references::{ObjectReference, list_references};
use crate::preview::federation::{find_template, group_autoscalers, iter_templates_of_kind};
use crate::propagation::interpreter::get_pod_spec_path;
use crate::propagation::plan::{PlanSet, PlannedTemplate};

/// Every API server creates them.
const BUILT_IN_PRIORITY_CLASSES: [&str; 2] = ["system-cluster-critical", "system-node-critical"];

/// Collects findings, each with the key of its object.
struct ReferenceChecker<'a> {
    plan_set: &'a PlanSet,
    findings: Vec<(ObjectKey, LintFinding)>,
}

/// Returns each finding with the key of its object.
pub(super) fn check_references(
    plan_set: &PlanSet,
    input_mode: InputMode,
) -> Vec<(ObjectKey, LintFinding)> {
    let mut checker = ReferenceChecker {
        plan_set,
        findings: Vec::new(),
    };
    checker.check_targets();
    checker.check_replication_policies();
    checker.check_priority_classes(input_mode);
    if !plan_set.context.clusters.is_empty() {
        checker.check_cluster_names();
    }
    checker.findings
}

impl ReferenceChecker<'_> {
    fn add_finding(&mut self, key: &ObjectKey, code: FindingCode, field: &str, message: String) {
        let finding = LintFinding::new(code, field, message);
        self.findings.push((key.clone(), finding));
    }

    fn check_targets(&mut self) {
        let autoscalers = group_autoscalers(self.plan_set);
        for reference in list_references(self.plan_set) {
            let ObjectReference {
                source,
                field,
                target,
                ..
            } = &reference;
            let Some(planned) = find_template(self.plan_set, target) else {
                let message = format!("{target} does not exist");
                self.add_finding(source, FindingCode::BrokenReference, field, message);
                continue;
            };
            let is_scaler = FEDERATED_HPA.matches_key(source)
                || (CRON_FEDERATED_HPA.matches_key(source) && !FEDERATED_HPA.matches_key(target));
            if !is_scaler {
                continue;
            }
            if let Some(cause) = self.find_scaling_obstacle(source, planned) {
                let message = format!("{target} cannot be scaled: {cause}");
                self.add_finding(source, FindingCode::BrokenReference, field, message);
            }
            for (autoscaler, spec) in autoscalers.get(target).into_iter().flatten() {
                if *autoscaler == source {
                    self.check_metrics(source, spec, planned);
                } else {
                    let message = format!("{autoscaler} also scales {target}");
                    self.add_finding(source, FindingCode::Conflict, field, message);
                }
            }
        }
    }

    fn check_replication_policies(&mut self) {
        let plan_set = self.plan_set;
        for (key, spec) in plan_set.context.replication_policies.iter_new_policies() {
            let database = DATABASE.build_key(key.namespace(), &spec.database);
            let Some(planned) = find_template(plan_set, &database) else {
                let message = format!("database {} does not exist", spec.database);
                self.add_finding(key, FindingCode::BrokenReference, "spec.database", message);
                continue;
            };
            let replaced = (spec.replace_data.iter()).map(|name| ("spec.replaceData", name));
            for (field, name) in replaced.chain([("spec.initialPrimary", &spec.initial_primary)]) {
                if !plan_set.context.clusters.is_empty() && planned.plan.find_group(name).is_none()
                {
                    let message = format!("the database is not scheduled to {name}");
                    self.add_finding(key, FindingCode::BrokenReference, field, message);
                }
            }
        }
    }

    fn find_scaling_obstacle(
        &self,
        autoscaler: &ObjectKey,
        PlannedTemplate { template, plan, .. }: &PlannedTemplate,
    ) -> Option<&'static str> {
        let context = &self.plan_set.context;
        let object = template.parse_object();
        if context.interpreters.has_scale_subresource(&object) == Some(false) {
            Some("its kind has no scale subresource")
        } else if !FEDERATED_HPA.matches_key(autoscaler) {
            None
        } else if context.interpreters.get_pod_selector(&object) == Ok(None) {
            Some("it has no spec.selector, and its kind has no podSelector hook")
        } else {
            (plan.policy.is_none() && plan.groups.is_empty())
                .then_some("no propagation policy claims it")
        }
    }

    /// Checks the containers and requests that resource metrics need, after overrides.
    fn check_metrics(&mut self, key: &ObjectKey, spec: &AutoscalerSpec, target: &PlannedTemplate) {
        let manifests = (target.plan.groups.iter()).flat_map(|group| group.manifests());
        let objects: Vec<_> = manifests.map(|manifest| manifest.parse_object()).collect();
        let pod_specs = objects.iter().filter_map(|object| {
            object.pointer(get_pod_spec_path(object).unwrap_or("/spec/template/spec"))
        });
        for (index, metric) in spec.metrics.iter().enumerate() {
            let Some(MetricSource::Resource(source)) = metric.get_source() else {
                continue;
            };
            let (resource, container_name) = (&source.name, &source.container);
            let has_request = |parent: &serde_json::Value| {
                let resources = &parent["resources"];
                !resources["requests"][resource].is_null()
                    || !resources["limits"][resource].is_null()
            };
            let cause = pod_specs.clone().find_map(|pod_spec| {
                let sidecars = (as_items(&pod_spec["initContainers"]).iter())
                    .filter(|container| container["restartPolicy"] == "Always");
                let containers: Vec<_> = (as_items(&pod_spec["containers"]).iter().chain(sidecars))
                    .filter(|container| {
                        container_name.is_empty() || container["name"] == *container_name
                    })
                    .collect();
                if containers.is_empty() && !container_name.is_empty() {
                    return Some(format!("has no container {container_name}"));
                }
                let needs_requests = source.target.type_ == TargetType::Utilization
                    && !(container_name.is_empty() && has_request(pod_spec));
                let container = (containers.into_iter())
                    .find(|container| needs_requests && !has_request(container))?;
                Some(format!(
                    "sets no {resource} request in container {}, so its utilization is unknown",
                    container["name"].as_str().unwrap_or_default()
                ))
            });
            if let Some(cause) = cause {
                let message = format!("{} {cause}", target.template.key);
                let field = format!("spec.metrics[{index}]");
                self.add_finding(key, FindingCode::BrokenReference, &field, message);
            }
        }
    }

    fn check_priority_classes(&mut self, input_mode: InputMode) {
        let plan_set = self.plan_set;
        // A hub always has some, so the user was not allowed to list them.
        if !input_mode.is_offline() && iter_templates_of_kind(plan_set, PRIORITY_CLASS).count() == 0
        {
            return;
        }
        for policy in plan_set.context.propagation_policies.iter() {
            let Some(priority) = &policy.spec.schedule_priority else {
                continue;
            };
            let class = PRIORITY_CLASS.build_key("", &priority.priority_class_name);
            if !BUILT_IN_PRIORITY_CLASSES.contains(&class.name())
                && find_template(plan_set, &class).is_none()
            {
                self.add_finding(
                    &policy.key,
                    FindingCode::BrokenReference,
                    "spec.schedulePriority.priorityClassName",
                    format!("{class} does not exist, so the priority is 0"),
                );
            }
        }
    }

    fn check_cluster_names(&mut self) {
        let plan_set = self.plan_set;
        let mut check_name = |key: &ObjectKey, field: &str, name: &str| {
            if plan_set.context.get_cluster(name).is_none() {
                let message = format!("Cluster {name} does not exist");
                self.add_finding(key, FindingCode::BrokenReference, field, message);
            }
        };
        let mut check_affinity = |key: &ObjectKey, field: String, affinity: &ClusterAffinity| {
            let names = &affinity.cluster_names;
            // Other findings report an affinity that selects no cluster.
            if (names.iter()).any(|name| plan_set.context.get_cluster(name).is_some()) {
                let field = format!("{field}.clusterNames");
                names.iter().for_each(|name| check_name(key, &field, name));
            }
            let field = format!("{field}.exclude");
            (affinity.exclude.iter()).for_each(|name| check_name(key, &field, name));
        };
        for policy in plan_set.context.propagation_policies.iter() {
            let placement = &policy.spec.placement;
            if let Some(affinity) = &placement.cluster_affinity {
                check_affinity(
                    &policy.key,
                    "spec.placement.clusterAffinity".into(),
                    affinity,
                );
            }
            for (index, term) in placement.cluster_affinities.iter().enumerate() {
                let field = format!("spec.placement.clusterAffinities[{index}]");
                check_affinity(&policy.key, field, &term.to_cluster_affinity());
            }
        }
        for policy in plan_set.context.override_policies.iter() {
            for (index, rule) in policy.rules().iter().enumerate() {
                if let Some(affinity) = &rule.target_cluster {
                    let field = format!("{}.targetCluster", policy.format_rule_path(index));
                    check_affinity(&policy.key, field, affinity);
                }
            }
        }
        for (key, scope) in plan_set.context.peers.iter_shared_services() {
            for (field, names) in scope.into_iter().flat_map(|scope| {
                [
                    ("spec.providerClusters", &scope.providers),
                    ("spec.consumerClusters", &scope.consumers),
                ]
            }) {
                (names.iter().flatten()).for_each(|name| check_name(&key, field, name));
            }
        }
        for PlannedTemplate { template, .. } in iter_templates_of_kind(plan_set, FEDERATED_QUOTA) {
            let spec = QuotaSpec::from_object(&template.parse_object());
            let assignments = spec.iter().flat_map(|spec| &spec.static_assignments);
            for (index, assignment) in assignments.enumerate() {
                let field = format!("spec.staticAssignments[{index}].clusterName");
                check_name(&template.key, &field, &assignment.cluster_name);
            }
        }
    }
}
