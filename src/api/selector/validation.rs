//! Validates selectors. In Karmada a malformed label selector matches nothing; Pennant rejects it.

use super::WILDCARD;
use crate::api::FieldError;
use crate::api::selector::{
    ClusterAffinity, LabelSelector, ResourceSelector, SelectorOperator, SelectorRequirement,
};

/// Returns the errors in a policy's `spec.resourceSelectors`. `policy_namespace` is empty for a
/// cluster-scoped policy.
pub(crate) fn validate_resource_selectors(
    selectors: &[ResourceSelector],
    policy_namespace: &str,
) -> Vec<FieldError> {
    let mut errors = Vec::new();
    for (index, selector) in selectors.iter().enumerate() {
        let field_path = format!("spec.resourceSelectors[{index}]");
        for (field, value) in [
            ("apiVersion", &selector.api_version),
            ("kind", &selector.kind),
        ] {
            if value.is_empty() {
                errors.push(FieldError::new(
                    format!("{field_path}.{field}"),
                    "must not be empty",
                ));
            } else if value.contains(WILDCARD) && value != WILDCARD {
                let message = format!(
                    "{value:?} is a partial wildcard: use an exact {field}, or \"*\" alone"
                );
                errors.push(FieldError::new(format!("{field_path}.{field}"), message));
            }
        }
        for (field, value) in [("namespace", &selector.namespace), ("name", &selector.name)] {
            if value == WILDCARD {
                let message =
                    format!("does not support a wildcard: omit {field} to match any value");
                errors.push(FieldError::new(format!("{field_path}.{field}"), message));
            }
        }
        if !policy_namespace.is_empty()
            && !selector.namespace.is_empty()
            && selector.namespace != policy_namespace
        {
            let message = format!(
                "a namespaced policy can select only in its own namespace, {policy_namespace}"
            );
            errors.push(FieldError::new(format!("{field_path}.namespace"), message));
        }
        if let Some(labels) = &selector.label_selector {
            errors.extend(validate_label_selector(
                labels,
                &format!("{field_path}.labelSelector"),
            ));
        }
    }
    errors
}

/// Returns the errors in `affinity`, whose field path is `field`.
pub(crate) fn validate_affinity(affinity: &ClusterAffinity, field: &str) -> Vec<FieldError> {
    let mut errors = Vec::new();
    if let Some(labels) = &affinity.label_selector {
        errors.extend(validate_label_selector(
            labels,
            &format!("{field}.labelSelector"),
        ));
    }
    for (index, requirement) in affinity
        .field_selector
        .iter()
        .flat_map(|selector| &selector.match_expressions)
        .enumerate()
    {
        let field_path = format!("{field}.fieldSelector.matchExpressions[{index}]");
        if !["provider", "region", "zone"].contains(&requirement.key.as_str()) {
            errors.push(FieldError::new(
                format!("{field_path}.key"),
                "must be provider, region or zone",
            ));
        }
        match requirement.operator {
            SelectorOperator::In | SelectorOperator::NotIn => {
                errors.extend(validate_requirement_values(requirement, &field_path))
            }
            _ => errors.push(FieldError::new(
                format!("{field_path}.operator"),
                "must be In or NotIn",
            )),
        }
    }
    errors
}

/// Returns the errors in `selector`, whose field path is `field`.
pub(crate) fn validate_label_selector(selector: &LabelSelector, field: &str) -> Vec<FieldError> {
    let mut errors = Vec::new();
    for (key, value) in &selector.match_labels {
        errors.extend(validate_label(
            key,
            std::slice::from_ref(value),
            &format!("{field}.matchLabels"),
        ));
    }
    for (index, requirement) in selector.match_expressions.iter().enumerate() {
        let field_path = format!("{field}.matchExpressions[{index}]");
        errors.extend(validate_label(
            &requirement.key,
            &requirement.values,
            &field_path,
        ));
        errors.extend(validate_requirement_values(requirement, &field_path));
    }
    errors
}

fn validate_label(key: &str, values: &[String], field_path: &str) -> Option<FieldError> {
    if !is_valid_label_key(key) {
        return Some(FieldError::new(
            field_path,
            format!("{key:?} is not a valid label key"),
        ));
    }
    let value = values.iter().find(|value| !is_valid_label_value(value))?;
    Some(FieldError::new(
        field_path,
        format!("{value:?} is not a valid label value"),
    ))
}

fn validate_requirement_values(
    requirement: &SelectorRequirement,
    field_path: &str,
) -> Option<FieldError> {
    let message = match (requirement.operator, requirement.values.is_empty()) {
        (SelectorOperator::In | SelectorOperator::NotIn, true) => {
            "must not be empty with operator In or NotIn"
        }
        (SelectorOperator::Exists | SelectorOperator::DoesNotExist, false) => {
            "must be empty with operator Exists or DoesNotExist"
        }
        _ => return None,
    };
    Some(FieldError::new(format!("{field_path}.values"), message))
}

/// Whether `key` is a valid label key: a name with an optional DNS subdomain prefix and a slash.
pub(crate) fn is_valid_label_key(key: &str) -> bool {
    let is_dns_label = |segment: &str| {
        is_valid_name_segment(
            segment,
            |byte| byte.is_ascii_lowercase() || byte.is_ascii_digit(),
            b"-",
        )
    };
    let (prefix, name) = key
        .split_once('/')
        .map_or((None, key), |(prefix, name)| (Some(prefix), name));
    !name.is_empty()
        && is_valid_label_value(name)
        && prefix.is_none_or(|prefix| prefix.len() <= 253 && prefix.split('.').all(is_dns_label))
}

/// Whether `value` is a valid label value.
pub(crate) fn is_valid_label_value(value: &str) -> bool {
    value.is_empty()
        || (value.len() <= 63 && is_valid_name_segment(value, u8::is_ascii_alphanumeric, b"-_."))
}

fn is_valid_name_segment(
    text: &str,
    is_alphanumeric: impl Fn(&u8) -> bool,
    separators: &[u8],
) -> bool {
    let bytes = text.as_bytes();
    bytes.first().is_some_and(&is_alphanumeric)
        && bytes.last().is_some_and(&is_alphanumeric)
        && bytes
            .iter()
            .all(|byte| is_alphanumeric(byte) || separators.contains(byte))
}
