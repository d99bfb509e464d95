//! The validation of an override policy that is independent of any template.

use super::{pointer, variables};
use crate::api::overrides::{
    EnvOverrider, FieldOverrider, ImageComponent, ImageOverrider, OverrideRule, OverrideSpec,
    OverriderOperator, OverriderSet,
};
use crate::api::{FieldError, selector};
use crate::propagation::interpreter::image;

/// Returns all errors in `spec`. `namespace` is empty for a ClusterOverridePolicy.
pub(crate) fn validate_override_spec(spec: &OverrideSpec, namespace: &str) -> Vec<FieldError> {
    let mut validator = OverrideValidator {
        errors: selector::validate_resource_selectors(&spec.resource_selectors, namespace),
        is_namespaced: !namespace.is_empty(),
    };
    if spec.override_rules.is_empty() {
        let legacy_rule = OverrideRule {
            target_cluster: spec.target_cluster.clone(),
            overriders: spec.overriders.clone(),
            ..OverrideRule::default()
        };
        validator.validate_rule(&legacy_rule, "spec");
    } else {
        let message = "cannot be used together with overrideRules: move the field into a rule";
        validator.require_condition(spec.target_cluster.is_none(), "spec.targetCluster", message);
        validator.require_condition(
            spec.overriders == OverriderSet::default(),
            "spec.overriders",
            message,
        );
    }
    for (index, rule) in spec.override_rules.iter().enumerate() {
        let field_path = format!("spec.overrideRules[{index}]");
        validator.validate_rule(rule, &field_path);
        // As in Karmada, the deprecated `spec.overriders` is exempt from this validation.
        for (field_path, field) in enumerate_items_with_paths(
            &rule.overriders.field_overrider,
            &field_path,
            "overriders.fieldOverrider",
        ) {
            validator.validate_field_values(field, &field_path);
        }
    }
    validator.errors
}

/// Whether `text` in `rule` has no variables. Other values are validated after expansion.
fn is_literal_value(rule: &OverrideRule, text: &str) -> bool {
    !rule.variables || !text.contains(variables::VARIABLE_PREFIX)
}
fn enumerate_items_with_paths<'a, T>(
    list: &'a [T],
    parent: &'a str,
    name: &'a str,
) -> impl Iterator<Item = (String, &'a T)> {
    list.iter()
        .enumerate()
        .map(move |(index, entry)| (format!("{parent}.{name}[{index}]"), entry))
}

struct OverrideValidator {
    errors: Vec<FieldError>,
    is_namespaced: bool,
}

impl OverrideValidator {
    fn require_condition(
        &mut self,
        is_valid: bool,
        field: impl Into<String>,
        message: impl Into<String>,
    ) {
        if !is_valid {
            self.errors.push(FieldError::new(field, message));
        }
    }

    fn validate_pointer(&mut self, path: &str, field: String) {
        let syntax_message =
            "must be a JSON Pointer that starts with a slash, such as /spec/replicas";
        self.require_condition(
            path.is_empty() || path.starts_with('/'),
            &field,
            syntax_message,
        );
        let depth_message = format!("has more than {} segments", pointer::MAX_SEGMENT_COUNT);
        self.require_condition(
            path.matches('/').count() <= pointer::MAX_SEGMENT_COUNT,
            field,
            depth_message,
        );
    }

    fn validate_rule(&mut self, rule: &OverrideRule, field_path: &str) {
        if let Some(target) = &rule.target_cluster {
            self.errors.extend(selector::validate_affinity(
                target,
                &format!("{field_path}.targetCluster"),
            ));
        }
        let overriders = &rule.overriders;
        let field_path = format!("{field_path}.overriders");
        for name in variables::list_rule_variables(rule)
            .iter()
            .filter(|name| !variables::is_known_variable(name))
        {
            self.errors.push(FieldError::new(
                &field_path,
                format!(
                    "${{{name}}} is not a supported variable: use {}",
                    variables::SUPPORTED_VARIABLES
                ),
            ));
        }

        self.require_condition(
            overriders
                .merge
                .as_ref()
                .is_none_or(|patch| patch.is_object()),
            format!("{field_path}.merge"),
            "must be a map",
        );
        for (field_path, image) in
            enumerate_items_with_paths(&overriders.image_overrider, &field_path, "imageOverrider")
        {
            self.validate_image_overrider(image, &field_path, rule);
        }
        for (field_path, env) in
            enumerate_items_with_paths(&overriders.env_overrider, &field_path, "envOverrider")
        {
            self.validate_env_overrider(env, &field_path);
        }
        for (field_path, labels) in
            enumerate_items_with_paths(&overriders.labels_overrider, &field_path, "labelsOverrider")
        {
            for (key, value) in &labels.value {
                let field_path = format!("{field_path}.value");
                self.require_condition(
                    selector::is_valid_label_key(key),
                    &field_path,
                    format!("{key:?} is not a valid label key"),
                );
                let is_valid =
                    !is_literal_value(rule, value) || selector::is_valid_label_value(value);
                self.require_condition(
                    is_valid,
                    field_path,
                    format!("the value of {key:?} is not a valid label value"),
                );
            }
        }
        for (field_path, annotations) in enumerate_items_with_paths(
            &overriders.annotations_overrider,
            &field_path,
            "annotationsOverrider",
        ) {
            for key in annotations.value.keys() {
                let is_valid = selector::is_valid_label_key(&key.to_ascii_lowercase());
                self.require_condition(
                    is_valid,
                    format!("{field_path}.value"),
                    format!("{key:?} is not a valid annotation key"),
                );
            }
        }
        for (field_path, field) in
            enumerate_items_with_paths(&overriders.field_overrider, &field_path, "fieldOverrider")
        {
            self.require_condition(
                field.json.is_empty() != field.yaml.is_empty(),
                &field_path,
                "requires exactly one of json and yaml",
            );
            self.validate_pointer(&field.field_path, format!("{field_path}.fieldPath"));
            for (field_path, operation) in
                enumerate_items_with_paths(&field.json, &field_path, "json")
                    .chain(enumerate_items_with_paths(&field.yaml, &field_path, "yaml"))
            {
                self.validate_pointer(&operation.sub_path, format!("{field_path}.subPath"));
            }
        }
        for (field_path, plaintext) in
            enumerate_items_with_paths(&overriders.plaintext, &field_path, "plaintext")
        {
            self.validate_pointer(&plaintext.path, format!("{field_path}.path"));
            if plaintext.value_from.is_some() {
                let field_path = format!("{field_path}.valueFrom");
                self.require_condition(
                    self.is_namespaced,
                    &field_path,
                    "requires an OverridePolicy, since the Secret is in the policy's namespace",
                );
                self.require_condition(
                    plaintext.value.is_null() && plaintext.operator != OverriderOperator::Remove,
                    field_path,
                    "cannot be used together with value or with operator remove",
                );
            }
        }
    }

    fn validate_image_overrider(
        &mut self,
        image: &ImageOverrider,
        field_path: &str,
        rule: &OverrideRule,
    ) {
        if let Some(predicate) = &image.predicate {
            self.validate_pointer(&predicate.path, format!("{field_path}.predicate.path"));
            self.require_condition(
                image.container_names.is_empty(),
                field_path,
                "predicate and containerNames cannot be used together",
            );
        }
        if is_literal_value(rule, &image.value)
            && (image.component, image.operator)
                == (ImageComponent::Tag, OverriderOperator::Replace)
        {
            let is_valid =
                image::is_valid_tag(&image.value) || image::is_valid_digest(&image.value);
            self.require_condition(
                is_valid,
                format!("{field_path}.value"),
                "must be an image tag or a digest",
            );
        }
    }

    fn validate_env_overrider(&mut self, env: &EnvOverrider, field_path: &str) {
        for (field_path, variable) in enumerate_items_with_paths(&env.value, field_path, "value") {
            self.require_condition(
                !variable.name.is_empty(),
                format!("{field_path}.name"),
                "must not be empty",
            );
            if let Some(source) = &variable.value_from {
                self.require_condition(
                    source.is_object(),
                    format!("{field_path}.valueFrom"),
                    "must be a map",
                );
                self.require_condition(
                    variable.value.is_none(),
                    field_path,
                    "value and valueFrom cannot be used together",
                );
            }
        }
    }

    fn validate_field_values(&mut self, field: &FieldOverrider, field_path: &str) {
        for (field_path, operation) in enumerate_items_with_paths(&field.json, field_path, "json")
            .chain(enumerate_items_with_paths(&field.yaml, field_path, "yaml"))
        {
            let field_path = format!("{field_path}.value");
            let has_value = !operation.value.is_null();
            match operation.operator {
                OverriderOperator::Remove => self.require_condition(
                    !has_value,
                    field_path,
                    "is not allowed with operator remove",
                ),
                OverriderOperator::Add | OverriderOperator::Replace => self.require_condition(
                    has_value,
                    field_path,
                    "is required with operators add and replace",
                ),
            }
        }
    }
}
