//! Decodes and validates override policies.

use serde_json::Value;

use super::{validation, variables};
use crate::api::object::{ObjectExt, ObjectKey, SelectorTarget};
use crate::api::overrides::{OverrideRule, OverrideSpec};
use crate::api::selector::{LabelSelector, MatchPriority, ResourceSelector};
use crate::api::{FieldError, OVERRIDE_POLICY, ValidationErrors, decode_field_strictly, selector};

/// An OverridePolicy or a ClusterOverridePolicy. An invalid policy has no rules, and causes an
/// error for every template that it matches.
#[derive(Debug)]
pub struct CompiledOverridePolicy {
    /// The policy's kind, namespace and name.
    pub(crate) key: ObjectKey,
    /// `metadata.uid`; empty offline.
    pub(crate) uid: String,
    /// `metadata.generation`.
    pub(crate) generation: i64,
    /// `None` matches every object in scope.
    selectors: Option<Vec<ResourceSelector>>,
    rules: Vec<OverrideRule>,
    /// The variables that each rule references.
    variable_names: Vec<Vec<String>>,
    /// Whether the policy has the deprecated `spec.overriders` in place of `spec.overrideRules`.
    is_legacy: bool,
    validation_errors: Option<ValidationErrors>,
}

impl CompiledOverridePolicy {
    /// Decodes and validates `object`. Errors are available from [`Self::validation_errors`].
    pub fn from_object(object: &Value) -> Self {
        let is_namespaced = object.kind() == OVERRIDE_POLICY.kind;
        let namespace = if is_namespaced {
            object.namespace()
        } else {
            ""
        };
        let mut policy = Self {
            key: ObjectKey::new(
                object.api_version(),
                object.kind(),
                namespace,
                object.name(),
            ),
            uid: object.get_metadata_field("uid").to_owned(),
            generation: object.generation(),
            selectors: None,
            rules: Vec::new(),
            variable_names: Vec::new(),
            is_legacy: false,
            validation_errors: None,
        };
        let validated = decode_field_strictly(object, "spec").and_then(|spec: OverrideSpec| {
            let mut errors = validation::validate_override_spec(&spec, namespace);
            if is_namespaced && namespace.is_empty() {
                errors.push(FieldError::new(
                    "metadata.namespace",
                    "is required for an OverridePolicy",
                ));
            }
            ValidationErrors::ensure_empty(errors).map(|()| spec)
        });
        match validated {
            Ok(OverrideSpec {
                resource_selectors,
                override_rules,
                target_cluster,
                overriders,
            }) => {
                policy.selectors =
                    Some(resource_selectors).filter(|selectors| !selectors.is_empty());
                policy.is_legacy = override_rules.is_empty();
                let legacy_rule = OverrideRule {
                    target_cluster,
                    overriders,
                    ..OverrideRule::default()
                };
                policy.rules = if policy.is_legacy {
                    vec![legacy_rule]
                } else {
                    override_rules
                };
                policy.variable_names = policy
                    .rules
                    .iter()
                    .map(variables::list_rule_variables)
                    .collect();
            }
            Err(validation_errors) => {
                policy.selectors = decode_selectors_leniently(&object["spec"]["resourceSelectors"]);
                policy.validation_errors = Some(validation_errors);
            }
        }
        policy
    }

    /// `None` if the policy is valid.
    pub fn validation_errors(&self) -> Option<&ValidationErrors> {
        self.validation_errors.as_ref()
    }

    /// Whether this is an OverridePolicy.
    pub(crate) fn is_namespaced(&self) -> bool {
        self.key.kind() == OVERRIDE_POLICY.kind
    }

    /// The resource selectors; empty if the policy matches every object in its scope.
    pub(crate) fn selectors(&self) -> &[ResourceSelector] {
        self.selectors.as_deref().unwrap_or_default()
    }

    /// The override rules. The deprecated `spec.overriders` is a single rule.
    pub(crate) fn rules(&self) -> &[OverrideRule] {
        &self.rules
    }

    /// The field path of a rule in the policy, such as `spec.overrideRules[2]`.
    pub(crate) fn format_rule_path(&self, rule_index: usize) -> String {
        if self.is_legacy {
            "spec".to_owned()
        } else {
            format!("spec.overrideRules[{rule_index}]")
        }
    }

    /// The specificity of the policy's best selector for `target`; `None` if none matches.
    pub(crate) fn compute_match_priority(&self, target: SelectorTarget) -> Option<MatchPriority> {
        if !self.is_in_scope(target) {
            return None;
        }
        self.selectors
            .as_ref()
            .map_or(Some(MatchPriority::Kind), |selectors| {
                selector::compute_match_priority(selectors, target)
            })
    }

    /// False only if the policy cannot match `target`. Label selectors of an OverridePolicy are
    /// ignored, since they apply to labels that a ClusterOverridePolicy may have changed.
    pub(crate) fn can_match_target(&self, target: SelectorTarget) -> bool {
        match &self.selectors {
            Some(selectors) if self.is_namespaced() => {
                self.is_in_scope(target)
                    && selectors
                        .iter()
                        .any(|selector| selector::matches_ignoring_labels(selector, target))
            }
            _ => self.compute_match_priority(target).is_some(),
        }
    }

    fn is_in_scope(&self, target: SelectorTarget) -> bool {
        !self.is_namespaced()
            || (!target.namespace.is_empty() && target.namespace == self.key.namespace())
    }

    pub(super) fn get_variable_names(&self, rule_index: usize) -> &[String] {
        &self.variable_names[rule_index]
    }
}

/// Decodes the readable fields of an invalid policy's `selectors`. A selector without a `kind`
/// matches nothing.
fn decode_selectors_leniently(selectors: &Value) -> Option<Vec<ResourceSelector>> {
    let list = match selectors {
        Value::Null => return None,
        Value::Array(list) if list.is_empty() => return None,
        Value::Array(list) => list.as_slice(),
        single => std::slice::from_ref(single),
    };
    let decode_selector = |selector: &Value| {
        let get_text = |field: &str| selector[field].as_str().unwrap_or_default().to_owned();
        let labels: Option<LabelSelector> = decode_field_strictly(selector, "labelSelector").ok();
        ResourceSelector {
            api_version: get_text("apiVersion"),
            kind: get_text("kind"),
            namespace: get_text("namespace"),
            name: get_text("name"),
            label_selector: labels
                .filter(|labels| selector::validate_label_selector(labels, "").is_empty()),
        }
    };
    Some(
        list.iter()
            .map(decode_selector)
            .filter(|selector| !selector.kind.is_empty())
            .collect(),
    )
}
