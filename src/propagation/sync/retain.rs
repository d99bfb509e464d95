//! Built-in retention of atomic values that both a manifest and a member's controllers or admission
//! write.

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use serde_json::{Value, json};

use super::managed_fields;
use crate::api::field_set::{has_children, has_identity, merge_field_sets, parse_item_entries};
use crate::api::labels;
use crate::api::object::{ObjectExt, as_items, get_api_group, set_metadata_entry};

/// On a member ServiceAccount: the manifest's `imagePullSecrets`. The member added any other entry.
const PULL_SECRETS_ANNOTATION: &str = "pennant.dev/pull-secrets";
/// Set if `spec.replicas` is the member's count, retained for an autoscaler that has not written it
/// yet.
pub(super) const RETAINED_REPLICAS_ANNOTATION: &str = "pennant.dev/retained-replicas";

const PULL_SECRETS_FIELD: &str = "imagePullSecrets";

/// Every annotation that the hub can add to a member object.
pub(crate) fn iter_hub_annotation_keys() -> impl Iterator<Item = &'static str> {
    labels::HUB_ANNOTATIONS
        .into_iter()
        .chain([PULL_SECRETS_ANNOTATION, RETAINED_REPLICAS_ANNOTATION])
}

/// Modifies `manifest` so that applying it retains the member's values in `live`.
pub(super) fn retain_member_values(manifest: &mut Value, live: &Value) {
    let owned = managed_fields::get_hub_fields(live);
    match (get_api_group(live.api_version()), live.kind()) {
        ("", "ServiceAccount") => retain_pull_secrets(manifest, live, owned),
        ("", "Pod") => retain_tolerations(manifest, live, owned),
        ("", "Secret") => retain_secret_values(manifest, live, owned),
        ("apiregistration.k8s.io", "APIService") => {
            retain_ca_bundle(manifest, live, owned, &["spec"])
        }
        ("apiextensions.k8s.io", "CustomResourceDefinition") => {
            retain_ca_bundle(
                manifest,
                live,
                owned,
                &["spec", "conversion", "webhook", "clientConfig"],
            );
        }
        ("admissionregistration.k8s.io", _) => {
            let entries = parse_item_entries(&owned["f:webhooks"]);
            for webhook in manifest
                .get_mut("webhooks")
                .and_then(Value::as_array_mut)
                .into_iter()
                .flatten()
            {
                let entry = entries
                    .iter()
                    .find(|entry| has_identity(webhook, &entry.identity));
                if let Some(live) = as_items(&live["webhooks"])
                    .iter()
                    .find(|live| live["name"] == webhook["name"])
                {
                    retain_ca_bundle(
                        webhook,
                        live,
                        entry.map_or(&Value::Null, |entry| entry.fields),
                        &["clientConfig"],
                    );
                }
            }
        }
        _ => {}
    }
}

/// Annotates a ServiceAccount's `manifest` with its rendered pull secrets, if it sets the list.
pub(super) fn record_pull_secrets(
    manifest: &mut Value,
    get_rendered_object: impl FnOnce() -> Value,
) {
    if manifest.is_group_kind("", "ServiceAccount") && manifest.get(PULL_SECRETS_FIELD).is_some() {
        let rendered_object = get_rendered_object();
        let names: Vec<_> = as_items(&rendered_object[PULL_SECRETS_FIELD])
            .iter()
            .map(get_secret_name)
            .collect();
        set_metadata_entry(
            manifest,
            "annotations",
            PULL_SECRETS_ANNOTATION,
            names.join(","),
        );
    }
}

fn get_secret_name(reference: &Value) -> &str {
    reference["name"].as_str().unwrap_or_default()
}

fn retain_pull_secrets(manifest: &mut Value, live: &Value, owned: &Value) {
    let rendered = as_items(&manifest[PULL_SECRETS_FIELD]);
    let current = as_items(&live[PULL_SECRETS_FIELD]);
    let recorded = live.get_annotation(PULL_SECRETS_ANNOTATION);
    if current.is_empty()
        || (recorded.is_none()
            && (rendered.is_empty() || owned.get("f:imagePullSecrets").is_some()))
    {
        return;
    }
    let is_injected = |reference: &&Value| {
        !rendered.contains(reference)
            && !recorded.is_some_and(|names| {
                names
                    .split(',')
                    .any(|name| name == get_secret_name(reference))
            })
    };
    let union: Vec<Value> = rendered
        .iter()
        .chain(current.iter().filter(is_injected))
        .cloned()
        .collect();
    // The member's order is retained, because an injector that sorts the list would rewrite any
    // other.
    let is_reordering =
        union.len() == current.len() && union.iter().all(|reference| current.contains(reference));
    manifest[PULL_SECRETS_FIELD] = if is_reordering {
        current.into()
    } else {
        union.into()
    };
}

/// Retains the tolerations that another manager added, since a Pod's tolerations cannot be removed.
fn retain_tolerations(manifest: &mut Value, live: &Value, owned: &Value) {
    let current = as_items(&live["spec"]["tolerations"]);
    if current.is_empty() || owned["f:spec"].get("f:tolerations").is_some() {
        return;
    }
    let Some(spec) = manifest.get_mut("spec").and_then(Value::as_object_mut) else {
        return;
    };
    let rendered = spec.remove("tolerations").unwrap_or_default();
    if as_items(&rendered)
        .iter()
        .any(|toleration| !current.contains(toleration))
    {
        let is_replaced = |toleration: &&Value| {
            let identity_fields = ["key", "operator", "value", "effect"];
            as_items(&rendered).iter().any(|other| {
                identity_fields
                    .iter()
                    .all(|name| other[name] == toleration[name])
            })
        };
        let added = current.iter().filter(|toleration| !is_replaced(toleration));
        spec.insert(
            "tolerations".into(),
            as_items(&rendered).iter().chain(added).cloned().collect(),
        );
    }
}

fn retain_secret_values(manifest: &mut Value, live: &Value, owned: &Value) {
    let Some(data) = manifest.get_mut("data").and_then(Value::as_object_mut) else {
        return;
    };
    let key_count = data.len();
    data.retain(|key, value| {
        let is_filled = live["data"]
            .get(key)
            .is_some_and(|current| current != value);
        !(is_filled && owned["f:data"].get(format!("f:{key}")).is_none() && is_placeholder(value))
    });
    if data.is_empty() && key_count > 0 {
        json_patch::merge(manifest, &json!({"data": null}));
    }
}

/// Omits a placeholder `caBundle` if the member set one. `parent` is the path of the enclosing map.
fn retain_ca_bundle(manifest: &mut Value, live: &Value, owned: &Value, parent: &[&str]) {
    let current = &parent.iter().fold(live, |value, name| &value[name])["caBundle"];
    let owned = parent
        .iter()
        .fold(owned, |set, name| &set[format!("f:{name}")]);
    let fields = parent
        .iter()
        .try_fold(manifest, |value, name| value.get_mut(name))
        .and_then(Value::as_object_mut);
    let Some(fields) = fields.filter(|_| !current.is_null() && owned.get("f:caBundle").is_none())
    else {
        return;
    };
    let has_certificate =
        |bundle: &Value| decode_text(bundle).contains("-----BEGIN CERTIFICATE-----");
    let is_replaceable = |bundle: &Value| {
        is_placeholder(bundle) || (!has_certificate(bundle) && has_certificate(current))
    };
    if fields.get("caBundle").is_some_and(is_replaceable) {
        fields.remove("caBundle");
    }
}

fn decode_text(base64: &Value) -> String {
    let bytes = BASE64_STANDARD
        .decode(base64.as_str().unwrap_or_default())
        .unwrap_or_default();
    String::from_utf8_lossy(&bytes).into_owned()
}

/// Whether `base64` decodes to blank text, `placeholder`, or the literal `\n` of old kubebuilder
/// output.
fn is_placeholder(base64: &Value) -> bool {
    let text = decode_text(base64);
    ["", "\\n", "placeholder"]
        .iter()
        .any(|placeholder| text.trim().eq_ignore_ascii_case(placeholder))
}

/// Sets the fields of a Pod's `manifest` to their values in `admitted`, the result of a dry-run
/// create. Admission mutates a Pod on creation and the spec is then immutable, so an update must
/// have the same values.
pub(crate) fn copy_admitted_values(manifest: &mut Value, admitted: &Value) {
    if let Some(spec) = manifest.get_mut("spec") {
        copy_leaf_values(
            spec,
            &admitted["spec"],
            &merge_field_sets(admitted.iter_managed_fields())["f:spec"],
        );
    }
}

fn copy_leaf_values(manifest: &mut Value, admitted: &Value, set: &Value) {
    match manifest {
        _ if admitted.is_null() || set.is_null() => {}
        Value::Object(fields) if has_children(set) => {
            for (name, field) in fields {
                copy_leaf_values(field, &admitted[name], &set[format!("f:{name}")]);
            }
        }
        Value::Array(list) if has_children(set) => {
            for entry in parse_item_entries(set) {
                let mut admitted_items = as_items(admitted)
                    .iter()
                    .filter(|item| has_identity(item, &entry.identity));
                for item in list
                    .iter_mut()
                    .filter(|item| has_identity(item, &entry.identity))
                {
                    copy_leaf_values(
                        item,
                        admitted_items.next().unwrap_or(&Value::Null),
                        entry.fields,
                    );
                }
            }
        }
        _ => *manifest = admitted.clone(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn add_managed_fields(mut object: Value, owned: Value, foreign: Value) -> Value {
        object["metadata"]["managedFields"] = json!([
            {"manager": "pennant", "operation": "Apply", "fieldsV1": owned},
            {"manager": "other", "operation": "Update", "fieldsV1": foreign},
        ]);
        object
    }

    #[test]
    fn retention_keeps_foreign_ca_bundle_only_for_placeholder() {
        let certificate = BASE64_STANDARD.encode("-----BEGIN CERTIFICATE-----\nmember");
        let manifest_certificate = BASE64_STANDARD.encode("-----BEGIN CERTIFICATE-----\nrender");
        for (api_version, kind, path) in [
            (
                "apiregistration.k8s.io/v1",
                "APIService",
                &["spec", "caBundle"][..],
            ),
            (
                "apiextensions.k8s.io/v1",
                "CustomResourceDefinition",
                &["spec", "conversion", "webhook", "clientConfig", "caBundle"],
            ),
        ] {
            let build_object = |bundle: &str| {
                let mut object = path
                    .iter()
                    .rfold(json!(bundle), |value, name| json!({*name: value}));
                object["apiVersion"] = api_version.into();
                object["kind"] = kind.into();
                object
            };
            let field_set = path
                .iter()
                .rfold(json!({}), |set, name| json!({format!("f:{name}"): set}));
            let is_applied = |bundle: &str, owned: &Value| {
                let mut manifest = build_object(bundle);
                retain_member_values(
                    &mut manifest,
                    &add_managed_fields(build_object(&certificate), owned.clone(), json!({})),
                );
                manifest == build_object(bundle)
            };
            for placeholder in ["", "Cg==", "XG4=", "dG9kbw=="] {
                assert!(!is_applied(placeholder, &json!({})), "{kind} {placeholder}");
                assert!(is_applied(placeholder, &field_set), "{kind} {placeholder}");
            }
            assert!(is_applied(&manifest_certificate, &json!({})), "{kind}");
        }
    }
}
