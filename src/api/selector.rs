//! Resource and cluster selectors.

mod index;
mod spec;
mod validation;

pub use index::SelectorIndex;
use serde_json::{Map, Value};
pub(crate) use spec::{
    ClusterAffinity, FieldSelector, LabelSelector, ResourceSelector, SelectorOperator,
    SelectorRequirement,
};
pub(crate) use validation::{
    is_valid_label_key, is_valid_label_value, validate_affinity, validate_label_selector,
    validate_resource_selectors,
};

use crate::api::cluster::Cluster;
use crate::api::object::SelectorTarget;
use crate::api::propagation::{SpreadConstraint, SpreadField};

/// The value of a selector's `apiVersion` or `kind` that matches any value.
pub(crate) const WILDCARD: &str = "*";

/// The specificity of a selector's match, in ascending order. Karmada calls it implicit priority.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) enum MatchPriority {
    /// By a wildcard alone.
    Wildcard(WildcardFields),
    /// By kind alone.
    Kind,
    /// By a wildcard and a label selector.
    WildcardLabels(WildcardFields),
    /// By kind and a label selector, even an empty one.
    Labels,
    /// By a wildcard and a name.
    WildcardName(WildcardFields),
    /// By kind and name.
    Name,
}

impl MatchPriority {
    /// The lowest priority of any selector.
    pub(crate) const MIN: Self = Self::Wildcard(WildcardFields::Both);
    /// The lowest priority of a selector that has a `name`.
    pub(crate) const MIN_BY_NAME: Self = Self::WildcardName(WildcardFields::Both);
}

/// The fields of a selector that are [`WILDCARD`], in ascending order of specificity.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) enum WildcardFields {
    /// `apiVersion` and `kind`.
    Both,
    /// Only `kind`.
    Kind,
    /// Only `apiVersion`.
    ApiVersion,
}

impl WildcardFields {
    /// `None` if neither `api_version` nor `kind` is a wildcard.
    pub(crate) fn from_type(api_version: &str, kind: &str) -> Option<Self> {
        match (api_version, kind) {
            (WILDCARD, WILDCARD) => Some(Self::Both),
            (_, WILDCARD) => Some(Self::Kind),
            (WILDCARD, _) => Some(Self::ApiVersion),
            _ => None,
        }
    }
}

/// The resource types that a wildcard selector matches.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct TypePattern {
    api_version: String,
    kind: String,
    is_namespaced_only: bool,
}

impl TypePattern {
    /// `None` if `selector` has no wildcard. `policy_namespace` is empty for a cluster-scoped
    /// policy.
    pub(crate) fn from_selector(
        selector: &ResourceSelector,
        policy_namespace: &str,
    ) -> Option<Self> {
        WildcardFields::from_type(&selector.api_version, &selector.kind)?;
        Some(Self {
            api_version: selector.api_version.clone(),
            kind: selector.kind.clone(),
            is_namespaced_only: !policy_namespace.is_empty() || !selector.namespace.is_empty(),
        })
    }

    /// Whether the selector can match objects of a resource type with the scope `is_namespaced`.
    pub(crate) fn matches_type(&self, api_version: &str, kind: &str, is_namespaced: bool) -> bool {
        matches_pattern(&self.api_version, api_version)
            && matches_pattern(&self.kind, kind)
            && (is_namespaced || !self.is_namespaced_only)
    }
}

/// Whether a selector's `apiVersion` or `kind`, `pattern`, matches `value`.
pub(crate) fn matches_pattern(pattern: &str, value: &str) -> bool {
    pattern == value || pattern == WILDCARD
}

/// The highest priority of the `selectors` that match `target`. The policy's scope is not checked.
pub(crate) fn compute_match_priority(
    selectors: &[ResourceSelector],
    target: SelectorTarget,
) -> Option<MatchPriority> {
    selectors
        .iter()
        .filter_map(|selector| compute_selector_priority(selector, target))
        .max()
}

/// The indices of the `selectors` that match `target`.
pub(crate) fn iter_matching_indices(
    selectors: &[ResourceSelector],
    target: SelectorTarget,
) -> impl Iterator<Item = usize> {
    (0..selectors.len())
        .filter(move |index| compute_selector_priority(&selectors[*index], target).is_some())
}

fn compute_selector_priority(
    selector: &ResourceSelector,
    target: SelectorTarget,
) -> Option<MatchPriority> {
    if !matches_ignoring_labels(selector, target) {
        return None;
    }
    let wildcard = WildcardFields::from_type(&selector.api_version, &selector.kind);
    match &selector.label_selector {
        _ if !selector.name.is_empty() => {
            Some(wildcard.map_or(MatchPriority::Name, MatchPriority::WildcardName))
        }
        Some(labels) if matches_labels(labels, target.labels) => {
            Some(wildcard.map_or(MatchPriority::Labels, MatchPriority::WildcardLabels))
        }
        Some(_) => None,
        None => Some(wildcard.map_or(MatchPriority::Kind, MatchPriority::Wildcard)),
    }
}

/// Whether `selector` matches `target`, ignoring its `labelSelector`. An empty `apiVersion`, which
/// only an invalid policy has, matches every version.
pub(crate) fn matches_ignoring_labels(selector: &ResourceSelector, target: SelectorTarget) -> bool {
    matches_pattern(&selector.kind, target.kind)
        && (matches_pattern(&selector.api_version, target.api_version)
            || selector.api_version.is_empty())
        && (selector.namespace.is_empty() || selector.namespace == target.namespace)
        && (selector.name.is_empty() || selector.name == target.name)
}

/// Whether `labels` satisfy `selector`.
pub(crate) fn matches_labels(selector: &LabelSelector, labels: &Map<String, Value>) -> bool {
    find_label_mismatch(selector, |key| labels.get(key).and_then(Value::as_str)).is_none()
}

/// Whether `affinity` matches `cluster`.
pub(crate) fn matches_affinity(affinity: &ClusterAffinity, cluster: &Cluster) -> bool {
    find_affinity_mismatch(affinity, cluster).is_none()
}

/// Describes the first requirement of `affinity` that `cluster` fails; `None` if it matches.
pub(crate) fn describe_affinity_mismatch(
    affinity: &ClusterAffinity,
    cluster: &Cluster,
) -> Option<String> {
    let describe_field = |field: &str, value: &str| match value {
        "" => format!("{field} is unset"),
        value => format!("{field} is {value}"),
    };
    let get_label = |key: &str| match cluster.labels.get(key) {
        Some(value) => format!("label {key} is {value:?}"),
        None => format!("label {key} is unset"),
    };
    Some(match find_affinity_mismatch(affinity, cluster)? {
        SelectorMismatch::Excluded => "the cluster is listed in exclude".to_owned(),
        SelectorMismatch::Unlisted => "the cluster is not listed in clusterNames".to_owned(),
        SelectorMismatch::Label(key, expected) => {
            format!("{}, but the selector requires {expected:?}", get_label(key))
        }
        SelectorMismatch::Expression(requirement) => format!(
            "{}, but {}",
            get_label(&requirement.key),
            describe_requirement(requirement)
        ),
        SelectorMismatch::Field(requirement) => {
            let actual_values = describe_field(
                &requirement.key,
                &get_field_values(cluster, &requirement.key).join(", "),
            );
            format!("{actual_values}, but {}", describe_requirement(requirement))
        }
    })
}

fn describe_requirement(requirement: &SelectorRequirement) -> String {
    let values = requirement.values.join(", ");
    match requirement.operator {
        SelectorOperator::In => format!("the selector requires one of [{values}]"),
        SelectorOperator::NotIn => format!("the selector excludes [{values}]"),
        SelectorOperator::Exists => "the selector requires the key to exist".to_owned(),
        SelectorOperator::DoesNotExist => "the selector requires the key to be absent".to_owned(),
    }
}

/// The first requirement of a selector that is not satisfied.
enum SelectorMismatch<'a> {
    Excluded,
    Unlisted,
    Label(&'a str, &'a str),
    Expression(&'a SelectorRequirement),
    Field(&'a SelectorRequirement),
}

fn find_affinity_mismatch<'a>(
    affinity: &'a ClusterAffinity,
    cluster: &Cluster,
) -> Option<SelectorMismatch<'a>> {
    if affinity.exclude.contains(&cluster.name) {
        return Some(SelectorMismatch::Excluded);
    }
    if !affinity.cluster_names.is_empty() && !affinity.cluster_names.contains(&cluster.name) {
        return Some(SelectorMismatch::Unlisted);
    }
    let get_label = |key: &str| cluster.labels.get(key).map(String::as_str);
    affinity
        .label_selector
        .as_ref()
        .and_then(|selector| find_label_mismatch(selector, get_label))
        .or_else(|| {
            let requirements = &affinity.field_selector.as_ref()?.match_expressions;
            requirements
                .iter()
                .find(|requirement| {
                    !satisfies_requirement(requirement, get_field_values(cluster, &requirement.key))
                })
                .map(SelectorMismatch::Field)
        })
}

fn find_label_mismatch<'a, 'l>(
    selector: &'a LabelSelector,
    get_label: impl Fn(&str) -> Option<&'l str>,
) -> Option<SelectorMismatch<'a>> {
    if let Some((key, expected)) = selector
        .match_labels
        .iter()
        .find(|(key, expected)| get_label(key) != Some(expected))
    {
        return Some(SelectorMismatch::Label(key, expected));
    }
    let is_unsatisfied = |requirement: &&SelectorRequirement| {
        !satisfies_requirement(requirement, get_label(&requirement.key).as_slice())
    };
    selector
        .match_expressions
        .iter()
        .find(is_unsatisfied)
        .map(SelectorMismatch::Expression)
}

/// Formats `selector` as the `labelSelector` parameter of a list.
pub(crate) fn format_label_selector(selector: &LabelSelector) -> String {
    let format_requirement = |SelectorRequirement {
                                  key,
                                  operator,
                                  values,
                              }: &SelectorRequirement| match operator {
        SelectorOperator::In => format!("{key} in ({})", values.join(",")),
        SelectorOperator::NotIn => format!("{key} notin ({})", values.join(",")),
        SelectorOperator::Exists => key.clone(),
        SelectorOperator::DoesNotExist => format!("!{key}"),
    };
    let equalities = selector
        .match_labels
        .iter()
        .map(|(key, value)| format!("{key}={value}"));
    equalities
        .chain(selector.match_expressions.iter().map(format_requirement))
        .collect::<Vec<_>>()
        .join(",")
}

/// The groups of `cluster` that `constraint` counts.
pub(crate) fn get_spread_groups<'a>(
    cluster: &'a Cluster,
    constraint: &SpreadConstraint,
) -> &'a [String] {
    match constraint.spread_by_label.as_str() {
        "" => get_topology_groups(cluster, constraint.spread_by_field),
        key => cluster.labels.get(key).map_or(&[], std::slice::from_ref),
    }
}

/// The values of the topology `field` of `cluster`. Only `Zone` can have more than one.
pub(crate) fn get_topology_groups(cluster: &Cluster, field: SpreadField) -> &[String] {
    let value = match field {
        SpreadField::Zone => return &cluster.spec.zones,
        SpreadField::Cluster => &cluster.name,
        SpreadField::Region => &cluster.spec.region,
        SpreadField::Provider => &cluster.spec.provider,
    };
    if value.is_empty() {
        &[]
    } else {
        std::slice::from_ref(value)
    }
}

/// The values of `cluster` for the field selector `key`.
fn get_field_values<'a>(cluster: &'a Cluster, key: &str) -> &'a [String] {
    let selectable_fields = [
        SpreadField::Region,
        SpreadField::Zone,
        SpreadField::Provider,
    ];
    selectable_fields
        .into_iter()
        .find(|field| field.as_str() == key)
        .map_or(&[], |field| get_topology_groups(cluster, field))
}

fn satisfies_requirement(
    requirement: &SelectorRequirement,
    actual_values: &[impl AsRef<str>],
) -> bool {
    let has_common_value = || {
        actual_values.iter().any(|value| {
            requirement
                .values
                .iter()
                .any(|expected| expected == value.as_ref())
        })
    };
    match requirement.operator {
        SelectorOperator::In => has_common_value(),
        SelectorOperator::NotIn => !has_common_value(),
        SelectorOperator::Exists => !actual_values.is_empty(),
        SelectorOperator::DoesNotExist => actual_values.is_empty(),
    }
}

#[cfg(test)]
mod tests;
