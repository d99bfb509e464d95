//! Affinity, topology spread and tolerations.

use k8s_openapi::api::core::v1::{
    self as core, NodeAffinity, NodeSelector, NodeSelectorRequirement, NodeSelectorTerm,
    PodAffinityTerm, PodAntiAffinity, PodSpec, Toleration, TopologySpreadConstraint,
    WeightedPodAffinityTerm,
};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::{LabelSelector, LabelSelectorRequirement};

use super::component::{ResolvedComponent, ResolvedDatabase};
use super::labels;
use super::pod::into_non_empty;
use super::spec::{
    AntiAffinity, AvailabilityPolicy, DatabaseAffinity, DatabaseSpec, TenancyType, build_string_map,
};

const HOSTNAME_LABEL: &str = "kubernetes.io/hostname";

fn resolve_tolerations(
    database: &ResolvedDatabase,
    component: &ResolvedComponent,
) -> Option<Vec<Toleration>> {
    into_non_empty(component.spec.tolerations.clone())
        .or_else(|| into_non_empty(database.spec.tolerations.clone()))
}

/// Sets the affinity, topology spread constraints and tolerations of `pod`, replacing those of the
/// component definition.
pub(crate) fn apply_scheduling_constraints(
    pod: &mut PodSpec,
    database: &ResolvedDatabase,
    component: &ResolvedComponent,
) {
    let explicit_affinity = component
        .spec
        .affinity
        .as_ref()
        .or(database.spec.affinity.as_ref());
    let affinity = explicit_affinity
        .cloned()
        .unwrap_or_else(|| build_shorthand_affinity(&database.spec));
    let is_required = affinity.pod_anti_affinity == AntiAffinity::Required;
    let peer_selector = LabelSelector {
        match_labels: Some(build_string_map([
            (labels::INSTANCE, database.name),
            (labels::COMPONENT, &component.spec.name),
        ])),
        match_expressions: None,
    };
    let mut keys = indexmap::IndexSet::new();
    keys.extend(affinity.topology_keys.iter().filter(|key| !key.is_empty()));

    let mut required_terms = Vec::new();
    let mut preferred_terms = Vec::new();
    for key in &keys {
        let pod_affinity_term = build_affinity_term(key, peer_selector.clone());
        if is_required {
            required_terms.push(pod_affinity_term);
        } else {
            preferred_terms.push(WeightedPodAffinityTerm {
                weight: 100,
                pod_affinity_term,
            });
        }
    }
    if affinity.tenancy == TenancyType::DedicatedNode {
        required_terms.push(build_affinity_term(
            HOSTNAME_LABEL,
            build_any_database_selector(),
        ));
    }
    let pod_anti_affinity =
        (!required_terms.is_empty() || !preferred_terms.is_empty()).then(|| PodAntiAffinity {
            required_during_scheduling_ignored_during_execution: into_non_empty(required_terms),
            preferred_during_scheduling_ignored_during_execution: into_non_empty(preferred_terms),
        });
    let pod_affinity = core::Affinity {
        node_affinity: build_node_affinity(&affinity),
        pod_anti_affinity,
        pod_affinity: None,
    };
    let spread = keys.iter().map(|key| TopologySpreadConstraint {
        max_skew: 1,
        topology_key: (*key).clone(),
        when_unsatisfiable: if is_required {
            "DoNotSchedule"
        } else {
            "ScheduleAnyway"
        }
        .into(),
        label_selector: Some(peer_selector.clone()),
        ..Default::default()
    });
    pod.affinity =
        Some(pod_affinity).filter(|pod_affinity| *pod_affinity != core::Affinity::default());
    pod.topology_spread_constraints = into_non_empty(spread.collect());
    pod.tolerations = resolve_tolerations(database, component);
}

fn build_shorthand_affinity(spec: &DatabaseSpec) -> DatabaseAffinity {
    let topology_keys = match spec.availability_policy {
        Some(AvailabilityPolicy::Zone) => vec!["topology.kubernetes.io/zone".into()],
        Some(AvailabilityPolicy::Node) => vec![HOSTNAME_LABEL.into()],
        Some(AvailabilityPolicy::None) | None => Vec::new(),
    };
    DatabaseAffinity {
        topology_keys,
        tenancy: spec.tenancy.unwrap_or_default(),
        ..Default::default()
    }
}

fn build_affinity_term(key: &str, selector: LabelSelector) -> PodAffinityTerm {
    PodAffinityTerm {
        topology_key: key.to_owned(),
        label_selector: Some(selector),
        ..Default::default()
    }
}

fn build_any_database_selector() -> LabelSelector {
    let values = ["Stateless", "Stateful", "Consensus", "Replication"]
        .map(String::from)
        .to_vec();
    let requirement = LabelSelectorRequirement {
        key: labels::WORKLOAD_TYPE.into(),
        operator: "In".into(),
        values: Some(values),
    };
    LabelSelector {
        match_expressions: Some(vec![requirement]),
        match_labels: None,
    }
}

fn build_node_affinity(affinity: &DatabaseAffinity) -> Option<NodeAffinity> {
    let expressions = affinity
        .node_labels
        .iter()
        .map(|(key, values)| NodeSelectorRequirement {
            key: key.clone(),
            operator: "In".into(),
            values: Some(
                values
                    .split(',')
                    .map(|value| value.trim().to_owned())
                    .collect(),
            ),
        });
    let term = NodeSelectorTerm {
        match_expressions: Some(into_non_empty(expressions.collect())?),
        match_fields: None,
    };
    Some(NodeAffinity {
        required_during_scheduling_ignored_during_execution: Some(NodeSelector {
            node_selector_terms: vec![term],
        }),
        preferred_during_scheduling_ignored_during_execution: None,
    })
}
