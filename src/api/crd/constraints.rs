//! Schema constraints with which an API server rejects an invalid policy. The hub repeats all of
//! this validation.
//!
//! The API server estimates the cost of a CEL rule as if every unbounded list filled a maximum-size
//! request. Rules are therefore attached to list items and run in constant time, and only a few
//! lists need `maxItems`.

use serde_json::{Value, json};

use super::schema::build_free_form_schema;
use crate::api::{APPLICATION, CLUSTER, CLUSTER_APPLICATION, KnownResource, application};

/// The key of a schema's CEL rules.
pub(crate) const CEL_RULES_KEY: &str = "x-kubernetes-validations";
/// The syntax of a Kubernetes label key.
pub(crate) const LABEL_KEY_PATTERN: &str = r"^([a-z0-9]([-a-z0-9]*[a-z0-9])?([.][a-z0-9]([-a-z0-9]*[a-z0-9])?)*/)?([A-Za-z0-9][-A-Za-z0-9_.]{0,61})?[A-Za-z0-9]$";
const LABEL_VALUE_PATTERN: &str = r"^(([A-Za-z0-9][-A-Za-z0-9_.]{0,61})?[A-Za-z0-9])?$";
/// Matches `*` alone, or a value without `*`.
const WILDCARD_PATTERN: &str = "^([*]|[^*]*)$";

/// Builds the schema of `metadata` for `kind`.
pub(crate) fn build_metadata_schema(kind: KnownResource) -> Value {
    let name =
        json!({"type": "string", "maxLength": 48, "pattern": "^[a-z0-9]([-a-z0-9]*[a-z0-9])?$"});
    if kind == CLUSTER {
        json!({"type": "object", "properties": {"name": name}})
    } else if kind == APPLICATION || kind == CLUSTER_APPLICATION {
        let name = json!({
            "type": "string",
            "maxLength": application::MAX_NAME_BYTES,
            "pattern": application::DNS_LABEL_PATTERN,
        });
        json!({"type": "object", "properties": {"name": name}})
    } else {
        json!({"type": "object"})
    }
}

/// Returns `(path suffix, constraint)` pairs. Each constraint is merged into the schema of every
/// field whose path has that suffix. A path starts with the type name, and `[]` denotes list items
/// or map values.
pub(crate) fn build_constraints() -> Vec<(&'static str, Value)> {
    let conditions =
        json!({"x-kubernetes-list-type": "map", "x-kubernetes-list-map-keys": ["type"]});
    let status = vec![(".status.conditions", conditions)];
    [
        status,
        build_selector_constraints(),
        build_override_constraints(),
        build_propagation_constraints(),
        build_placement_constraints(),
        build_application_constraints(),
        build_remaining_constraints(),
    ]
    .concat()
}

fn build_cel_rule(rule: impl Into<String>, message: &str) -> Value {
    json!({CEL_RULES_KEY: [{"rule": rule.into(), "message": message}]})
}

/// Formats a CEL expression that is true if the list, map or string `field` is present and not
/// empty.
fn format_non_empty_check(field: &str) -> String {
    format!("(has({field}) && size({field}) > 0)")
}

fn build_json_pointer_rule(field: &str) -> Value {
    let message =
        format!("{field} must be a JSON Pointer that starts with a slash, such as /spec/replicas");
    build_cel_rule(
        format!("size(self.{field}) == 0 || self.{field}.startsWith('/')"),
        &message,
    )
}

fn build_selector_constraints() -> Vec<(&'static str, Value)> {
    let values_rule = format!(
        "(self.operator == 'In' || self.operator == 'NotIn') == {}",
        format_non_empty_check("self.values")
    );
    vec![
        (
            ".resourceSelectors[].apiVersion",
            json!({"minLength": 1, "pattern": WILDCARD_PATTERN}),
        ),
        (
            ".resourceSelectors[].kind",
            json!({"minLength": 1, "pattern": WILDCARD_PATTERN}),
        ),
        (
            ".matchExpressions[]",
            build_cel_rule(
                values_rule,
                "In and NotIn require values, and Exists and DoesNotExist do not allow values",
            ),
        ),
        (
            ".labelSelector.matchLabels[]",
            json!({"pattern": LABEL_VALUE_PATTERN}),
        ),
        (
            ".labelSelector.matchExpressions[].key",
            json!({"pattern": LABEL_KEY_PATTERN}),
        ),
        (
            ".labelSelector.matchExpressions[].values[]",
            json!({"pattern": LABEL_VALUE_PATTERN}),
        ),
        (
            ".fieldSelector.matchExpressions[].key",
            json!({"enum": ["provider", "region", "zone"]}),
        ),
        (
            ".fieldSelector.matchExpressions[].operator",
            json!({"enum": ["In", "NotIn"]}),
        ),
    ]
}

fn build_override_constraints() -> Vec<(&'static str, Value)> {
    let has_rules = format_non_empty_check("self.overrideRules");
    let lists = [
        "plaintext",
        "imageOverrider",
        "commandOverrider",
        "argsOverrider",
        "envOverrider",
    ]
    .into_iter()
    .chain(["labelsOverrider", "annotationsOverrider", "fieldOverrider"]);
    let has_any_overrider = lists
        .map(|list| format_non_empty_check(&format!("self.overriders.{list}")))
        .collect::<Vec<_>>()
        .join(" || ");
    let has_legacy_overriders =
        format!("(has(self.overriders) && (has(self.overriders.merge) || {has_any_overrider}))");
    // CEL cannot access an untyped field, so these constraints use OpenAPI.
    let build_operator_schema = |names: &[&str]| json!({"operator": {"enum": names}});
    let value_schema = json!({"anyOf": [
        {"properties": build_operator_schema(&["add", "replace"]), "required": ["value"]},
        {"properties": build_operator_schema(&["remove"]), "not": {"required": ["value"]}},
    ]});
    let format_rule = format!(
        "{} != {}",
        format_non_empty_check("self.json"),
        format_non_empty_check("self.yaml")
    );
    let target_rule = format!(
        "!(has(self.predicate) && {})",
        format_non_empty_check("self.containerNames")
    );
    let tag_rule = format!(
        "self.component != 'Tag' || self.operator != 'replace' || {}",
        format_non_empty_check("self.value")
    );
    vec![
        (
            "OverrideSpec.spec",
            build_cel_rule(
                format!("!({has_rules} && has(self.targetCluster))"),
                "targetCluster cannot be used together with overrideRules: move it into a rule",
            ),
        ),
        (
            "OverrideSpec.spec",
            build_cel_rule(
                format!("!({has_rules} && {has_legacy_overriders})"),
                "overriders cannot be used together with overrideRules: move it into a rule",
            ),
        ),
        (".overriders.merge", build_free_form_schema()),
        (".plaintext[]", build_json_pointer_rule("path")),
        (
            ".imageOverrider[]",
            build_cel_rule(
                target_rule,
                "predicate and containerNames cannot be used together",
            ),
        ),
        (
            ".imageOverrider[]",
            build_cel_rule(tag_rule, "replacing a Tag requires a value"),
        ),
        (
            ".imageOverrider[].predicate",
            build_json_pointer_rule("path"),
        ),
        (
            ".envOverrider[].value[]",
            build_cel_rule(
                "!(has(self.value) && has(self.valueFrom))",
                "value and valueFrom cannot be used together",
            ),
        ),
        (".envOverrider[].value[].name", json!({"minLength": 1})),
        (
            ".envOverrider[].value[].valueFrom",
            build_free_form_schema(),
        ),
        (
            ".labelsOverrider[].value[]",
            json!({"pattern": format!(r"{LABEL_VALUE_PATTERN}|\$\{{cluster\.")}),
        ),
        (
            ".fieldOverrider[]",
            build_cel_rule(format_rule, "requires exactly one of json and yaml"),
        ),
        (".fieldOverrider[]", build_json_pointer_rule("fieldPath")),
        (
            ".fieldOverrider[].json[]",
            build_json_pointer_rule("subPath"),
        ),
        (
            ".fieldOverrider[].yaml[]",
            build_json_pointer_rule("subPath"),
        ),
        (
            ".overrideRules[].overriders.fieldOverrider[].json[]",
            value_schema.clone(),
        ),
        (
            ".overrideRules[].overriders.fieldOverrider[].yaml[]",
            value_schema,
        ),
    ]
}

fn build_propagation_constraints() -> Vec<(&'static str, Value)> {
    let preemption_rule = format!(
        "self.preemption != 'Always' || self.resourceSelectors.all(s, {})",
        format_non_empty_check("s.name")
    );
    let dependencies_rule = "!has(self.failover) || !has(self.failover.application) || \
                             (has(self.propagateDeps) && self.propagateDeps)";
    let has_cluster_names = format_non_empty_check("self.dispatchingOnClusters.clusterNames");
    let suspension_rule = format!(
        "!(has(self.dispatching) && self.dispatching && has(self.dispatchingOnClusters) && \
         {has_cluster_names})"
    );
    let grace_period_rule =
        "!has(self.gracePeriodSeconds) || self.purgeMode in ['Gracefully', 'Graciously']";
    vec![
        (
            "PropagationSpec.spec",
            build_cel_rule(
                preemption_rule,
                "every resource selector requires a name when preemption is Always",
            ),
        ),
        (
            "PropagationSpec.spec",
            build_cel_rule(
                dependencies_rule,
                "propagateDeps must be true for application failover",
            ),
        ),
        (
            ".spec.schedulerName",
            build_cel_rule(
                "self in ['', 'default-scheduler']",
                "only default-scheduler is supported",
            ),
        ),
        (
            ".spec.schedulerName",
            json!({"default": "default-scheduler"}),
        ),
        (
            ".spec.suspension",
            build_cel_rule(
                suspension_rule,
                "set dispatching or dispatchingOnClusters, not both",
            ),
        ),
        (
            ".failover.application",
            build_cel_rule(
                grace_period_rule,
                "gracePeriodSeconds requires purgeMode: Gracefully",
            ),
        ),
        (
            ".decisionConditions.tolerationSeconds",
            json!({"default": 300}),
        ),
    ]
}

fn build_placement_constraints() -> Vec<(&'static str, Value)> {
    let affinity_rule = format!(
        "!(has(self.clusterAffinity) && {})",
        format_non_empty_check("self.clusterAffinities")
    );
    let unique_name_rule = build_cel_rule(
        "self.all(a, self.exists_one(b, a.affinityName == b.affinityName))",
        "each affinityName may be used once",
    );
    let has_tiers = format_non_empty_check("self.overflowAffinities");
    let tier_name_rule = format!(
        "!{has_tiers} || self.overflowAffinities.all(t, t.affinityName != self.affinityName)"
    );
    let has_selector = format!(
        "has(self.labelSelector) || has(self.fieldSelector) || {} || {}",
        format_non_empty_check("self.clusterNames"),
        format_non_empty_check("self.exclude")
    );
    let scheduling = "self.replicaScheduling";
    let requires_capacity = format!(
        "has({scheduling}) && {scheduling}.replicaSchedulingType == 'Divided' && \
         ((has({scheduling}.replicaDivisionPreference) && {scheduling}.replicaDivisionPreference \
         == 'Aggregated') || (has({scheduling}.weightPreference) && \
         has({scheduling}.weightPreference.dynamicWeight)))"
    );
    let has_overflow = format!(
        "has(self.clusterAffinities) && self.clusterAffinities.exists(t, {})",
        format_non_empty_check("t.overflowAffinities")
    );
    let format_spread_field = |variable: &str| {
        format!("(has({variable}.spreadByField) ? {variable}.spreadByField : 'cluster')")
    };
    let unique_field_rule = format!(
        "self.all(a, has(a.spreadByLabel) || self.exists_one(b, !has(b.spreadByLabel) && {} == {}))",
        format_spread_field("a"),
        format_spread_field("b")
    );
    let cluster_field_rule = format!(
        "self.all(a, has(a.spreadByLabel)) || self.exists(a, !has(a.spreadByLabel) && {} == 'cluster')",
        format_spread_field("a")
    );
    let bounds_rule = "!has(self.minGroups) || !has(self.maxGroups) || self.maxGroups == 0 || \
                       self.maxGroups >= self.minGroups";
    let toleration_rule = format!(
        "!(has(self.operator) && self.operator == 'Exists' && {})",
        format_non_empty_check("self.value")
    );
    vec![
        (
            ".spec.placement",
            build_cel_rule(
                affinity_rule,
                "set clusterAffinity or clusterAffinities, not both",
            ),
        ),
        (
            ".spec.placement",
            build_cel_rule(
                format!("!({has_overflow}) || ({requires_capacity})"),
                "overflowAffinities requires dynamicWeight or Aggregated replica scheduling",
            ),
        ),
        (".clusterAffinities", json!({"maxItems": 64})),
        (".overflowAffinities", json!({"maxItems": 64})),
        ("Affinities", unique_name_rule),
        (".affinityName", json!({"pattern": LABEL_KEY_PATTERN})),
        (
            ".clusterAffinities[]",
            build_cel_rule(tier_name_rule, "each affinityName may be used once"),
        ),
        (
            ".clusterAffinities[]",
            build_cel_rule(
                format!("!{has_tiers} || {has_selector}"),
                "overflowAffinities requires a cluster selector in its affinity term",
            ),
        ),
        (".clusterTolerations", json!({"maxItems": 4096})),
        (
            ".clusterTolerations[]",
            build_cel_rule(
                toleration_rule,
                "value would be ignored, since the operator is Exists",
            ),
        ),
        (".spreadConstraints", json!({"maxItems": 16})),
        (
            ".spreadConstraints",
            build_cel_rule(
                unique_field_rule,
                "each spreadByField may be constrained once",
            ),
        ),
        (
            ".spreadConstraints",
            build_cel_rule(
                cluster_field_rule,
                "also requires a constraint with spreadByField: cluster",
            ),
        ),
        (
            ".spreadConstraints[]",
            build_cel_rule(bounds_rule, "maxGroups is less than minGroups"),
        ),
        (
            ".spreadConstraints[]",
            build_cel_rule(
                format!(
                    "!({} && has(self.spreadByField) && self.spreadByField != 'cluster')",
                    format_non_empty_check("self.spreadByLabel")
                ),
                "spreadByLabel cannot be used together with spreadByField",
            ),
        ),
    ]
}

fn build_application_constraints() -> Vec<(&'static str, Value)> {
    let build_exclusive_rule = |first: &str, second: &str| {
        build_cel_rule(
            format!("has(self.{first}) != has(self.{second})"),
            &format!("requires exactly one of {first} and {second}"),
        )
    };
    let list_limit = json!({"maxItems": application::MAX_REFERENCE_COUNT});
    let patterns = [
        (".source.helm.repository", application::REPOSITORY_PATTERN),
        (".source.helm.chart", application::CHART_PATTERN),
        (".source.helm.version", application::VERSION_PATTERN),
        (".source.bundle.digest", application::DIGEST_PATTERN),
        (".spec.targetNamespace", application::DNS_LABEL_PATTERN),
        (".spec.dependsOn[].name", application::DNS_LABEL_PATTERN),
    ];
    patterns
        .map(|(path, pattern)| (path, json!({"pattern": pattern})))
        .into_iter()
        .chain([
            (
                "ApplicationSpec.spec.source",
                build_exclusive_rule("helm", "bundle"),
            ),
            (
                "ApplicationSpec.spec.valuesFrom[]",
                build_exclusive_rule("secretRef", "configMapRef"),
            ),
            ("ApplicationSpec.spec.valuesFrom", list_limit.clone()),
            ("ApplicationSpec.spec.dependsOn", list_limit),
        ])
        .collect()
}

fn build_remaining_constraints() -> Vec<(&'static str, Value)> {
    let proxy_header_rule = format!(
        "!{} || has(self.proxyURL)",
        format_non_empty_check("self.proxyHeader")
    );
    vec![
        (
            "ClusterSpec.spec",
            build_cel_rule(proxy_header_rule, "proxyHeader requires proxyURL"),
        ),
        (
            ".spec.apiEndpoint",
            json!({"pattern": "^(https?://[^/@?#]+(/[^@?#]*)?)?$"}),
        ),
        (
            ".spec.proxyURL",
            json!({"pattern": "^((https?|socks5)://.+)?$"}),
        ),
        (
            "TaintPolicySpec.spec.taints[].key",
            json!({"pattern": LABEL_KEY_PATTERN}),
        ),
        (
            "OperationSpec.spec",
            build_cel_rule(
                "self == oldSelf",
                "spec is immutable: create another DatabaseOperation",
            ),
        ),
        (
            "AutoscalerSpec.spec.scaleTargetRef",
            json!({"required": ["apiVersion", "kind", "name"]}),
        ),
        (
            "ReplicationSpec.spec",
            build_cel_rule(
                "self.database == oldSelf.database",
                "spec.database is immutable: create another ReplicationPolicy",
            ),
        ),
        ("OperationSpec.spec.database", json!({"minLength": 1})),
        (
            "OperationSpec.spec.backup",
            json!({"pattern": "^[a-z0-9]([-a-z0-9]{0,61}[a-z0-9])?$"}),
        ),
    ]
}
