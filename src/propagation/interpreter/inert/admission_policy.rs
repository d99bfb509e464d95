//! Disables ValidatingAdmissionPolicies and MutatingAdmissionPolicies on the hub. A binding has no
//! effect without its policy, so bindings are stored unchanged.

use serde_json::{Value, json};

use super::{DISABLED_MARKER, is_hub_only, remove_marker};
use crate::api::labels::FIELD_MANAGER;
use crate::api::object::{ObjectExt, as_items};

const SELECTOR_POINTER: &str = "/spec/matchConstraints/objectSelector";

pub(super) fn remove_disabled_markers(policy: &mut Value) {
    if let Some(spec) = policy.get_mut("spec") {
        remove_marker(spec, "matchConditions", "name");
    }
    if let Some(selector) = policy.pointer_mut(SELECTOR_POINTER) {
        remove_marker(selector, "matchExpressions", "key");
    }
}

fn append_item(parent: &mut Value, list: &str, item: Value) {
    parent[list] = as_items(&parent[list])
        .iter()
        .cloned()
        .chain([item])
        .collect();
}

/// Whether `policy` can only warn or audit. A policy with no binding does not count, so that it is
/// already disabled when a denying binding arrives. Missing parameters deny under any binding.
fn is_advisory(policy: &Value, bindings: &[Value]) -> bool {
    let mut actions = bindings
        .iter()
        .filter(|binding| binding["spec"]["policyName"] == policy.name())
        .flat_map(|binding| as_items(&binding["spec"]["validationActions"]))
        .peekable();
    policy["spec"]["paramKind"].is_null()
        && actions.peek().is_some()
        && actions.all(|action| action == "Warn" || action == "Audit")
}

/// The next merge patch that disables the admission policy `stored`, or enables it if it is
/// hub-only or advisory. `bindings` are all those of its kind. `None` if no patch is needed.
pub fn build_policy_patch(stored: &Value, bindings: &[Value]) -> Option<Value> {
    let mut desired = stored.clone();
    remove_disabled_markers(&mut desired);
    // Pennant's policies are identified by name, since 0.1.0 stored them without the label.
    let is_template = !is_hub_only(stored) && !stored.name().ends_with(".pennant.dev");
    if is_template && !is_advisory(stored, bindings) && desired["spec"].is_object() {
        // No apply removes this item, since the list is merged by name.
        append_item(
            &mut desired["spec"],
            "matchConditions",
            json!({"name": DISABLED_MARKER, "expression": "false"}),
        );
        // Missing parameters deny a request before the match conditions are evaluated.
        if desired["spec"]["paramKind"].is_object()
            && let Some(selector) = desired
                .pointer_mut(SELECTOR_POINTER)
                .filter(|selector| selector.is_object())
        {
            append_item(
                selector,
                "matchExpressions",
                json!({"key": DISABLED_MARKER, "operator": "Exists"}),
            );
        }
    }
    let mut patch = if desired == *stored {
        json!({"metadata": {"managedFields": release_match_constraints(stored)?}})
    } else {
        let expressions =
            &desired["spec"]["matchConstraints"]["objectSelector"]["matchExpressions"];
        json!({"spec": {
            "matchConditions": desired["spec"]["matchConditions"],
            "matchConstraints": {"objectSelector": {"matchExpressions": expressions}},
        }})
    };
    patch["metadata"]["resourceVersion"] = stored.get_metadata_field("resourceVersion").into();
    Some(patch)
}

/// Returns the `managedFields` of `stored` without the hub's ownership of `matchConstraints`. That
/// field is atomic, so the disabling patch owns all of it, and the user's next apply would
/// conflict.
fn release_match_constraints(stored: &Value) -> Option<Vec<Value>> {
    let mut entries: Vec<Value> = stored.iter_managed_fields().cloned().collect();
    let entry = entries.iter_mut().find(|entry| {
        entry["manager"] == FIELD_MANAGER
            && entry["operation"] == "Update"
            && entry["subresource"].is_null()
    })?;
    entry
        .pointer_mut("/fieldsV1/f:spec")?
        .as_object_mut()?
        .remove("f:matchConstraints")?;
    Some(entries)
}
