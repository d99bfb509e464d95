//! Disables templates that would affect the hub's API server, and restores their original form for
//! the members.
//!
//! The MutatingAdmissionPolicies in `inert/policies.yaml` rewrite such objects on admission.
//! Admission policies are exempt from admission, so the hub patches those itself: see
//! [`build_policy_patch`].

mod admission_policy;
mod manifests;

use serde_json::{Map, Value, json};

pub use self::admission_policy::build_policy_patch;
pub(crate) use self::manifests::{
    API_SERVICE, MUTATING_POLICY_VERSIONS, POLICIES_UNAVAILABLE_MESSAGE, REWRITTEN_KINDS,
    VALIDATING_BINDING, VALIDATING_POLICY, VALIDATING_WEBHOOKS, build_hub_only_metadata,
    build_mutating_policies,
};
use super::get_group_and_kind;
use crate::api::object::{ObjectExt, as_items};

/// Label on a hub object: with `true`, the object is active on the hub and is not propagated.
pub const HUB_ONLY_LABEL: &str = "pennant.dev/hub-only";
/// The key prefix of the annotations that store moved fields. The suffix is the path below `spec`.
const SAVED_ANNOTATION_PREFIX: &str = "original.pennant.dev/";
/// The name of the match condition, selector key or printer column that indicates a disabled item.
const DISABLED_MARKER: &str = "pennant.dev/disabled-on-hub";
/// The priority level of a disabled FlowSchema.
const DISABLED_PRIORITY_LEVEL: &str = "pennant-disabled-on-hub";
/// The field manager that owns the fields which [`restore_original_object`] restored to a Service.
pub(super) const RESTORED_FIELD_MANAGER: &str = "original.pennant.dev";
/// More segments than any saved field has. A longer path would create deeply nested maps.
const MAX_SAVED_PATH_DEPTH: usize = 16;

/// The kinds that the hub's API server stores in a rewritten form.
#[derive(Clone, Copy, PartialEq)]
enum RewrittenKind {
    WebhookConfiguration,
    AdmissionPolicy,
    ApiService,
    Crd,
    FlowSchema,
    Service,
}

impl RewrittenKind {
    fn from_object(object: &Value) -> Option<Self> {
        Some(match get_group_and_kind(object) {
            (
                "admissionregistration.k8s.io",
                "ValidatingWebhookConfiguration" | "MutatingWebhookConfiguration",
            ) => Self::WebhookConfiguration,
            (
                "admissionregistration.k8s.io",
                "ValidatingAdmissionPolicy" | "MutatingAdmissionPolicy",
            ) => Self::AdmissionPolicy,
            ("apiregistration.k8s.io", "APIService") => Self::ApiService,
            ("apiextensions.k8s.io", "CustomResourceDefinition") => Self::Crd,
            ("flowcontrol.apiserver.k8s.io", "FlowSchema") => Self::FlowSchema,
            ("", "Service") => Self::Service,
            _ => return None,
        })
    }
}

fn is_hub_only(object: &Value) -> bool {
    object.get_label(HUB_ONLY_LABEL) == Some("true")
}

fn has_marker(list: &Value, field: &str) -> bool {
    as_items(list)
        .iter()
        .any(|item| item[field] == DISABLED_MARKER)
}

/// Removes the items of `parent[list]` whose `field` is [`DISABLED_MARKER`], and the list if it
/// becomes empty. Returns whether any item was removed.
fn remove_marker(parent: &mut Value, list: &str, field: &str) -> bool {
    if !has_marker(&parent[list], field) {
        return false;
    }
    let remaining: Vec<_> = as_items(&parent[list])
        .iter()
        .filter(|item| item[field] != DISABLED_MARKER)
        .cloned()
        .collect();
    match parent.as_object_mut() {
        Some(parent) if remaining.is_empty() => _ = parent.remove(list),
        _ => parent[list] = remaining.into(),
    }
    true
}

fn iter_items_mut<'a>(object: &'a mut Value, pointer: &str) -> impl Iterator<Item = &'a mut Value> {
    object
        .pointer_mut(pointer)
        .and_then(Value::as_array_mut)
        .into_iter()
        .flatten()
}

/// Reverts the hub's admission rewrites in `object`. Objects of other kinds are unchanged.
pub fn restore_original_object(object: &mut Value) {
    let Some(kind) = RewrittenKind::from_object(object) else {
        return;
    };
    match kind {
        RewrittenKind::WebhookConfiguration => {
            for webhook in iter_items_mut(object, "/webhooks") {
                remove_marker(webhook, "matchConditions", "name");
            }
        }
        RewrittenKind::AdmissionPolicy => admission_policy::remove_disabled_markers(object),
        RewrittenKind::ApiService => {
            restore_fields(
                object,
                "service.name",
                &["service", "caBundle", "insecureSkipTLSVerify"],
            );
        }
        RewrittenKind::Crd => {
            restore_fields(object, "conversion.strategy", &["conversion"]);
            for version in iter_items_mut(object, "/spec/versions") {
                if remove_marker(version, "additionalPrinterColumns", "name") {
                    version["served"] = true.into();
                }
            }
        }
        RewrittenKind::FlowSchema => {
            restore_fields(
                object,
                "priorityLevelConfiguration.name",
                &["priorityLevelConfiguration"],
            );
        }
        RewrittenKind::Service => restore_allocations(object),
    }
}

/// Removes the annotations that store moved fields, and returns their values by path.
fn take_saved_values(object: &mut Value) -> Map<String, Value> {
    let mut saved = Map::new();
    let Some(metadata) = object.get_mut("metadata").and_then(Value::as_object_mut) else {
        return saved;
    };
    let Some(annotations) = metadata
        .get_mut("annotations")
        .and_then(Value::as_object_mut)
    else {
        return saved;
    };
    annotations.retain(|key, text| {
        let Some((path, text)) = key.strip_prefix(SAVED_ANNOTATION_PREFIX).zip(text.as_str())
        else {
            return true;
        };
        saved.insert(path.to_owned(), parse_saved_value(path, text));
        false
    });
    if annotations.is_empty() && !saved.is_empty() {
        metadata.remove("annotations");
    }
    saved
}

/// Converts `text` to the type of the field at `path`. Invalid text remains a string, so that the
/// member's validation error names the field.
fn parse_saved_value(path: &str, text: &str) -> Value {
    match path.rsplit('.').next() {
        Some("port" | "nodePort" | "healthCheckNodePort" | "insecureSkipTLSVerify") => {
            let parsed = serde_json::from_str::<Value>(text).ok();
            parsed
                .filter(|value| !value.is_array() && !value.is_object())
                .unwrap_or_else(|| text.into())
        }
        Some("clusterIPs" | "conversionReviewVersions") => text.split(',').collect(),
        _ => text.into(),
    }
}

/// Restores the saved values below the `spec` fields `roots`, if a value at `required_path` is
/// saved.
fn restore_fields(object: &mut Value, required_path: &str, roots: &[&str]) {
    let saved = take_saved_values(object);
    if !saved.contains_key(required_path) {
        return;
    }
    for (path, value) in saved {
        if path
            .split('.')
            .next()
            .is_some_and(|root| roots.contains(&root))
            && path.split('.').count() <= MAX_SAVED_PATH_DEPTH
        {
            let patch = path
                .rsplit('.')
                .fold(value, |value, field| json!({field: value}));
            json_patch::merge(object, &json!({"spec": patch}));
        }
    }
}

/// Restores the cluster IPs and node ports of `service`. Tenants can write the annotations, so only
/// the fields that the admission policy moves are restored.
fn restore_allocations(service: &mut Value) {
    let mut saved = take_saved_values(service);
    if saved.is_empty() || !service["spec"].is_object() {
        return;
    }
    let mut field_set = json!({});
    for field in ["clusterIP", "clusterIPs", "healthCheckNodePort"] {
        if let Some(value) = saved.remove(field) {
            service["spec"][field] = value;
            field_set[format!("f:{field}")] = json!({});
        }
    }
    for port in iter_items_mut(service, "/spec/ports") {
        let path = format!(
            "ports.{}.{}.nodePort",
            port["port"],
            port["protocol"].as_str().unwrap_or("TCP")
        );
        if port.is_object()
            && let Some(value) = saved.remove(&path)
        {
            port["nodePort"] = value;
            field_set["f:ports"][format_port_key(port)] = json!({"f:nodePort": {}});
        }
    }
    if let Some(entries) = service
        .pointer_mut("/metadata/managedFields")
        .and_then(Value::as_array_mut)
    {
        entries.push(json!({"manager": RESTORED_FIELD_MANAGER, "fieldsV1": {"f:spec": field_set}}));
    }
}

/// The `fieldsV1` key of a Service port.
pub(super) fn format_port_key(port: &Value) -> String {
    format!(
        r#"k:{{"port":{},"protocol":{}}}"#,
        port["port"], port["protocol"]
    )
}

/// Describes the side effect that `stored` has on the hub. Always `None` for an object that was
/// written while the hub's MutatingAdmissionPolicies were enforced.
pub fn describe_hub_effect(stored: &Value) -> Option<&'static str> {
    let spec = &stored["spec"];
    let (is_active, effect) = match RewrittenKind::from_object(stored)
        .filter(|_| !is_hub_only(stored))?
    {
        RewrittenKind::WebhookConfiguration => (
            as_items(&stored["webhooks"]).iter().any(|webhook| {
                webhook["clientConfig"]["service"].is_object()
                    && !has_marker(&webhook["matchConditions"], "name")
            }),
            "the webhooks are also called on the hub, where their Service has no pods, so matching \
             writes to the hub can fail",
        ),
        RewrittenKind::ApiService => (
            spec["service"].is_object(),
            "the APIService is also registered on the hub, where its Service has no pods, so \
             namespace deletion cannot finish on the hub",
        ),
        RewrittenKind::Crd => (
            spec["conversion"]["strategy"] == "Webhook",
            "the conversion webhook is also called on the hub, so hub requests for any version \
             except the storage version can fail",
        ),
        RewrittenKind::FlowSchema => (
            stored
                .get_annotation("apf.kubernetes.io/autoupdate-spec")
                .is_none()
                && spec["priorityLevelConfiguration"]["name"] != DISABLED_PRIORITY_LEVEL,
            "the FlowSchema also classifies requests on the hub, and can throttle them",
        ),
        RewrittenKind::Service => (
            spec["clusterIP"] != "None"
                && super::ownership::iter_field_sets(stored)
                    .any(|fields| !fields["f:spec"]["f:clusterIP"].is_null()),
            "spec.clusterIP is allocated on the hub, and is not propagated to the members",
        ),
        RewrittenKind::AdmissionPolicy => return None,
    };
    is_active.then_some(effect)
}

/// Whether [`describe_hub_effect`] can report an object of this kind.
pub(crate) fn can_have_hub_effect(object: &Value) -> bool {
    RewrittenKind::from_object(object).is_some()
}

/// Whether `stored` is a disabled APIService whose group version is in `stale_group_versions`, and
/// so still blocks namespace deletion. An API server lists a once active APIService in discovery
/// until it restarts.
pub(crate) fn is_stale_api_service(stored: &Value, stale_group_versions: &[String]) -> bool {
    let Some((version, group)) = stored.name().split_once('.') else {
        return false;
    };
    RewrittenKind::from_object(stored) == Some(RewrittenKind::ApiService)
        && stored["spec"]["service"].is_null()
        && stale_group_versions.contains(&format!("{group}/{version}"))
}

/// Whether `stored`, a webhook configuration or an admission policy, is disabled on the hub.
pub fn is_disabled_admission(stored: &Value) -> bool {
    as_items(&stored["webhooks"])
        .iter()
        .chain([&stored["spec"]])
        .any(|parent| has_marker(&parent["matchConditions"], "name"))
}

#[cfg(test)]
mod tests;
