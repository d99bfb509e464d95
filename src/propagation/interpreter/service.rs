//! Removes the values that the hub's API server allocated or defaulted from a rendered Service.

use std::collections::HashSet;

use serde_json::Value;

use super::inert::{RESTORED_FIELD_MANAGER, format_port_key};
use super::ownership::{has_managed_fields, is_server_assigned, iter_field_sets};
use crate::api::object::{ObjectExt, as_items};

/// The tag of a value that the hub allocated. No valid value starts with it.
const ALLOCATED_PREFIX: &str = "allocated by the hub: ";

/// Returns the stored Service `template` with each allocated value tagged, or `None` for any other
/// object. The tag distinguishes an allocated value from an equal value that an override sets.
pub(crate) fn tag_allocated_values(template: &Value) -> Option<Value> {
    if !template.is_group_kind("", "Service") || !has_managed_fields(template) {
        return None;
    }
    let tag_value = |value: &mut Value| {
        let text = value
            .as_str()
            .map_or_else(|| value.to_string(), str::to_owned);
        *value = format!("{ALLOCATED_PREFIX}{text}").into();
    };
    let mut tagged = template.clone();
    let spec = tagged.get_mut("spec")?.as_object_mut()?;
    for (field, value) in spec
        .iter_mut()
        .filter(|(field, _)| is_server_allocated(template, field))
    {
        match value.as_array_mut() {
            Some(values) if field == "ipFamilies" => {
                for value in values {
                    tag_value(value);
                }
            }
            Some(_) => {}
            None => tag_value(value),
        }
    }
    for port in spec
        .get_mut("ports")
        .and_then(Value::as_array_mut)
        .into_iter()
        .flatten()
    {
        if port["nodePort"].is_number() && !is_node_port_owned(template, port) {
            tag_value(&mut port["nodePort"]);
        }
    }
    Some(tagged)
}

/// Whether the API server that stored `template` allocated `spec.<field>`.
fn is_server_allocated(template: &Value, field: &str) -> bool {
    let value = &template["spec"][field];
    match field {
        "healthCheckNodePort" | "ipFamilies" | "ipFamilyPolicy" => {
            is_server_assigned(template, field)
        }
        // An address in `spec` is allocated from that server's range, even if the user requested
        // it. Only an address that was restored from an annotation, or read from a file, is
        // propagated.
        "clusterIP" | "clusterIPs" => {
            let is_restored = template.iter_managed_fields().any(|entry| {
                entry["manager"] == RESTORED_FIELD_MANAGER
                    && !entry["fieldsV1"]["f:spec"][format!("f:{field}")].is_null()
            });
            (has_managed_fields(template) || !template.get_metadata_field("uid").is_empty())
                && !is_restored
                && !is_headless_address(value)
        }
        _ => false,
    }
}

fn is_headless_address(addresses: &Value) -> bool {
    addresses == "None" || addresses[0] == "None"
}

/// Whether `rendered` is a Service with a cluster IP that differs from that of `template`.
pub(crate) fn has_overridden_cluster_ip(rendered: &Value, template: &Value) -> bool {
    template.is_group_kind("", "Service")
        && ["clusterIP", "clusterIPs"].iter().any(|field| {
            let value = &rendered["spec"][field];
            !value.is_null() && !is_headless_address(value) && *value != template["spec"][field]
        })
}

/// Removes the cluster IPs of the Service `rendered`, so that the member allocates them.
pub(crate) fn remove_cluster_ip(rendered: &mut Value) {
    for field in ["clusterIP", "clusterIPs"] {
        remove_field(&mut rendered["spec"], field);
    }
}

/// Removes allocated values from `rendered`, which is `template` after overrides. A value that an
/// override changed is preserved.
pub(super) fn sanitize_service(rendered: &mut Value, template: &Value) {
    let Some(spec) = rendered.get_mut("spec").filter(|spec| spec.is_object()) else {
        return;
    };
    // `clusterIPs` is stale if an override changed `clusterIP` to or from `None`.
    let is_headless_changed = is_headless_address(&spec["clusterIP"])
        != is_headless_address(&template["spec"]["clusterIP"]);
    for field in [
        "clusterIP",
        "clusterIPs",
        "healthCheckNodePort",
        "ipFamilies",
        "ipFamilyPolicy",
    ] {
        let is_outdated = field == "clusterIPs" && is_headless_changed;
        if spec[field] == ""
            || (spec[field] == template["spec"][field]
                && (is_outdated || is_server_allocated(template, field)))
        {
            remove_field(spec, field);
        }
    }
    // If an override appended an IP family, the allocated first family is preserved.
    for family in spec
        .get_mut("ipFamilies")
        .and_then(Value::as_array_mut)
        .into_iter()
        .flatten()
    {
        if let Some(untagged) = family
            .as_str()
            .and_then(|text| text.strip_prefix(ALLOCATED_PREFIX))
        {
            *family = untagged.into();
        }
    }
    remove_invalid_defaults(spec, template);
    if has_managed_fields(template) {
        remove_allocated_node_ports(spec, template);
        // The API server retains this field after a change to ExternalName. It is omitted from list
        // responses, but not from every watch event.
        let field = "internalTrafficPolicy";
        if template["spec"]["type"] == "ExternalName" && spec[field] == template["spec"][field] {
            remove_field(spec, field);
        }
    }
}

fn remove_field(parent: &mut Value, field: &str) {
    if let Some(fields) = parent.as_object_mut() {
        fields.remove(field);
    }
}

/// Removes the defaults that became invalid when an override changed `type` or `externalIPs`.
fn remove_invalid_defaults(spec: &mut Value, template: &Value) {
    let is_load_balancer = spec["type"] == "LoadBalancer";
    let is_external = is_load_balancer
        || spec["type"] == "NodePort"
        || !as_items(&spec["externalIPs"]).is_empty();
    for (field, default, is_valid) in [
        (
            "allocateLoadBalancerNodePorts",
            Value::from(true),
            is_load_balancer,
        ),
        (
            "externalTrafficPolicy",
            Value::from("Cluster"),
            is_external && spec["type"] != "ExternalName",
        ),
    ] {
        if !is_valid && spec[field] == default && template["spec"][field] == default {
            remove_field(spec, field);
        }
    }
}

/// Removes the node ports that the hub allocated. They are matched by value, since an override may
/// have reordered or renumbered the ports.
fn remove_allocated_node_ports(spec: &mut Value, template: &Value) {
    let (explicit, allocated): (Vec<&Value>, Vec<&Value>) = as_items(&template["spec"]["ports"])
        .iter()
        .partition(|port| is_node_port_owned(template, port));
    let [explicit, allocated]: [HashSet<&Value>; 2] = [explicit, allocated]
        .map(|ports| ports.into_iter().map(|port| &port["nodePort"]).collect());
    for port in spec
        .get_mut("ports")
        .and_then(Value::as_array_mut)
        .into_iter()
        .flatten()
    {
        if allocated.contains(&port["nodePort"]) && !explicit.contains(&port["nodePort"]) {
            remove_field(port, "nodePort");
        }
    }
}

fn is_node_port_owned(template: &Value, port: &Value) -> bool {
    let key = format_port_key(port);
    iter_field_sets(template)
        .any(|fields| !fields["f:spec"]["f:ports"][&key]["f:nodePort"].is_null())
}
